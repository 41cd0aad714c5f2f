for python in '/my env/bin/python' python3; do
    if command -v "$python" >/dev/null 2>&1; then
        exec "$python" -I -S -X utf8 "${0%/*}/launcher.pyz" "$@"
    fi
done
echo "slurm-launch (usage-error, python): there is no $python on $(uname -n); name a Python 3.11 or newer with --python" >&2
exit 4
