"""The command line, and --help."""

import pytest

from slurm_launch.cli import main
from slurm_launch.cli.arguments import parse
from slurm_launch.cli.commands import COMMANDS
from slurm_launch.core.outcome import UsageError
from slurm_launch.core.run_options import RunOptions


@pytest.mark.parametrize("name", [name for name in COMMANDS if not name.startswith("_")])
def test_help_opens_with_a_sentence_an_example_and_a_few_options(capsys, name):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    sentence, example, _, first, *rest = capsys.readouterr().out.split("\n\n")
    assert sentence.endswith(".") and example.startswith(f"  slurm-launch {name} ") and 0 < first.count("\n  -") <= 12
    assert len(rest) <= 1 or first.startswith("common options:")


def test_an_option_that_is_given_twice_adds_up_or_is_the_same():
    words = ["-N2", "--nodes", "2", "--local", "--local", "--test-list=a", "--test-list=b"]
    assert parse("run", words, [RunOptions])[0] == {"nodes": "2", "local": True, "test-list": ["a", "b"]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-N2 --nodes=3", "--nodes is given twice"),
        ("--requirements=a --requirements=b", "--requirements is given twice"),
        ("--no-local --local", "--local is given with --no-local"),
        ("--env=A=hunter2 --env=A=b", "--env gives A two values"),
    ],
)
def test_no_option_cancels_another(words, message):
    with pytest.raises(UsageError, match=message):
        parse("run", words.split(), [RunOptions])


@pytest.mark.parametrize(
    ("word", "shown"),
    [("ABSENT_S3_KEY", True), ("hunter2", False), ("hf_aBcDeFgH", False), ("AKIAIOSFODNN7EXAMPLE", False)],
)
def test_a_missing_variable_is_named_unless_it_may_be_a_secret(word, shown):
    with pytest.raises(UsageError) as refusal:
        RunOptions({"env": [word]})
    assert (word in str(refusal.value)) == shown
