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


class RecordsWanted(Message):
    """The rank has something to leave for the end of the run. Answer with `RecordsPlace`."""


class RecordsPlace(PluginOrder):
    """How the paths of this rank's files for this session begin."""

    stem: str


class Settings(Record):
    """pytest's options that the supervisor takes over."""

    maxfail: int = 0
    max_suite_reruns: int | None = None  # From pytest-rerunfailures.
    collect_only: bool = False
    continue_on_collection_errors: bool = False
    uncaptured: bool = False
    pytest_split_active: bool = False
    junit_path: str = ""
    junit_prefix: str = ""
    rootdir: str = ""
    python: str = ""
    coverage: str = ""  # How coverage is measured, as JSON, which only the plugin's `combine` reads.
    timeout: float = 0.0  # pytest-timeout's, for a test with no marker.
    fail_on_flaky: bool = False
    verbosity: int = 0
    report_chars: str = ""
    durations: int | None = None
    durations_min: float = 0.005
    warnings: bool = True
    junit_suite_name: str = "pytest"
    junit_logging: str = "no"
    junit_log_passing_tests: bool = True
    junit_duration_report: str = "total"
    cache: CacheUse = CacheUse()


class TryDetails(Message):
    """What one rank knows of a try beyond its result. The journal has the same fields, as `Detailed`."""

    test: str
    stdout: str = ""
    stderr: str = ""
    log: str = ""
    setup: float = 0.0
    teardown: float = 0.0


class SuiteProperties(Message):
    """From `record_testsuite_property`."""

    properties: tuple[tuple[str, ...], ...]


class WarningSeen(Message):
    """For pytest's summary of warnings."""

    text: str
    test: str
