# Sourced. Puts on PATH the programs that Debian lacks, and installs them where there is micromamba.
tools=/var/tmp/slurm-launch-tests-0

# Debian 12 has no Apptainer, and conda-forge has.
apptainer=$tools/apptainer
PATH=$PATH:$apptainer/bin
if ! command -v apptainer >/dev/null && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$apptainer" --channel conda-forge apptainer
fi
# What runs the GitHub action and the GitLab template. Its Node comes first: gitlab-ci-local needs 22.
ci_tools=$tools/ci-tools
PATH=$ci_tools/bin:$PATH
if [ ! -x "$ci_tools/bin/gitlab-ci-local" ] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$ci_tools" --channel conda-forge act actionlint nodejs=22
    npm install --global --silent --prefix "$ci_tools" gitlab-ci-local@4
fi
