"""The plugin cannot import the protocol, so this holds its side against the records."""

import ast

from slurm_launch.core import processes, protocol
from slurm_launch.core.step import PytestSpec
from slurm_launch.plugin import channel, stacks
from slurm_launch.plugin.takeover import overrides
from tests.supplies import CHECKOUT

NODES = [
    node for path in (CHECKOUT / "slurm_launch/plugin").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
]


def calls_of(*methods):
    return [node for node in NODES if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in methods]


def test_each_message_that_the_plugin_sends_is_a_record_with_those_fields():
    sent = calls_of("send")
    assert len(sent) > 15
    for call in sent:
        record, named = getattr(protocol, call.args[0].value), {keyword.arg for keyword in call.keywords}
        assert not issubclass(record, protocol.PluginOrder) and named - {None} <= set(record._fields)
        assert {name for name in record._fields if not hasattr(record, name)} <= named
    assert calls_of("_send_report")
    for call in calls_of("_send_report"):
        assert {keyword.arg for keyword in call.keywords} <= set(protocol.PhaseReport._fields)


def test_the_plugin_takes_every_order_and_reads_only_their_fields():
    orders = {kind.__name__: kind for kind in protocol.PluginOrder.__subclasses__()}
    assert {word.value for call in calls_of("receive") for word in call.args} == set(orders)
    read = {
        node.slice.value
        for node in NODES
        if isinstance(node, ast.Subscript) and getattr(node.value, "id", "") == "order"
    }
    assert read and read <= {"type", *(name for kind in orders.values() for name in kind._fields)}


def test_the_settings_that_it_sends_are_the_records():
    def keys_of(function):
        (found,) = (node for node in NODES if getattr(node, "name", "") == function)
        return {key.value for key in found.body[-1].value.keys if key}

    assert keys_of("_read_settings") | {"timeout", "coverage"} == set(protocol.Settings._fields)
    assert keys_of("_summarising") | set(overrides._JUNIT_SETTINGS) == set(protocol.Summarising._fields)


def test_both_sides_agree_on_the_spec_and_the_signal():
    of_the_parent = {"inbox", "parent", "step", "scratch", "coverage_file", "undecided"}
    assert set(channel.RankSpec.__annotations__) - of_the_parent <= set(PytestSpec._fields)
    assert stacks.STACK_SIGNAL == processes.STACK_SIGNAL
