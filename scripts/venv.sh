# Sourced. `use_venv DIR PIP_ARGUMENT...` makes or updates a virtual environment, and puts it on PATH.
use_venv() {
    local directory=$1 python
    shift
    if [ ! -x "$directory/bin/pip" ]; then
        # The system's Python first: the test cluster's non-root user cannot read one in a home directory.
        for python in ${PYTHON:-/usr/bin/python3 python3} ""; do
            [ -n "$python" ] || { echo "This needs Python 3.11 or newer, with its venv module." >&2; exit 1; }
            "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$python" -m venv "$directory"
    fi
    "$directory/bin/pip" install --quiet --disable-pip-version-check --upgrade pip setuptools
    "$directory/bin/pip" install --quiet --disable-pip-version-check "$@"
    PATH=$(cd "$directory" && pwd)/bin:$PATH
}
