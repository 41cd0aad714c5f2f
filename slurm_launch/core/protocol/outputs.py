"""Messages about what pytest and its plugins would write or print, which the supervisor does once for all ranks."""

from slurm_launch.core.codec import Record
from slurm_launch.core.protocol.base import Message, PluginOrder


class CacheUse(Record):
    """How pytest uses its cache. The journal has the same fields, as `Caching`."""

    directory: str = ""
    cleared: bool = False
    stepwise: int = 0
    test_count: int | None = None


class CacheWanted(Message):
    """--lf, --ff, --nf or --sw needs the cache. Answer with `CacheFile`."""

    use: CacheUse


class CacheFile(PluginOrder):
    """The file that stands in for the cache in every step."""

    path: str


class Settings(Record):
    """pytest's options that the supervisor takes over."""

    maxfail: int = 0
    collect_only: bool = False
    continue_on_collection_errors: bool = False
    uncaptured: bool = False
    pytest_split_active: bool = False
    junit_path: str = ""
    junit_prefix: str = ""
    rootdir: str = ""
    python: str = ""
    coverage: str = ""  # pytest-cov's options as JSON, which only the plugin's `combine` reads.
    timeout: float = 0.0  # pytest-timeout's, for a test with no marker.
    fail_on_flaky: bool = False
    verbosity: int = 0
    report_chars: str = ""
    durations: int | None = None
    durations_min: float = 0.005
    warnings: bool = True
    per_rank_report_flags: tuple[str, ...] = ()  # Options for a report that each rank writes over the others'.
    cache: CacheUse = CacheUse()


class WarningSeen(Message):
    """For pytest's summary of warnings."""

    text: str
    test: str
