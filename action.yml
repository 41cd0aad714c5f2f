name: slurm-launch
description: Run a pytest suite on many Slurm nodes and get one true verdict

inputs:
  command:
    description: What every rank runs, as words that may be quoted. By default the config's
  options:
    description: Any options of `slurm-launch run`, as words that may be quoted
  config:
    description: A TOML file; by default pyproject.toml
  profile:
    description: A profile of the config
  ssh:
    description: The login node, for a runner that has no Slurm
  splits:
    description: The number of shards
  group:
    description: The shard to run, from 1
  lease:
    description: The job cancels itself when the runner has been gone for this long. Empty leaves it to the config
    default: 10m
  executable:
    description: The path of slurm-launch on the runner
    default: slurm-launch
  working-directory:
    description: Where the command runs, from the workspace
    default: .

outputs:
  outcome:
    description: passed, failed, infrastructure, or another outcome of the run
    value: ${{ steps.keep.outputs.outcome }}
  run-dir:
    description: The run directory. It holds secrets, so upload slurm-launch-reports instead
    value: ${{ steps.name.outputs.run-dir }}
  reports:
    description: This run's directory in slurm-launch-reports
    value: ${{ steps.keep.outputs.reports }}

runs:
  using: composite
  steps:
    - id: name
      name: Name the run
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: echo "run-dir=$PWD/.slurm-launch/$(date +%Y%m%d-%H%M%S)-$RANDOM$RANDOM" >>"$GITHUB_OUTPUT"

    # Inputs reach the script as variables, so that none of their text is ever run.
    - name: Run the tests
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        LAUNCH_COMMAND: ${{ inputs.command }}
        LAUNCH_OPTIONS: ${{ inputs.options }}
        LAUNCH_CONFIG: ${{ inputs.config }}
        LAUNCH_PROFILE: ${{ inputs.profile }}
        LAUNCH_SSH: ${{ inputs.ssh }}
        LAUNCH_SPLITS: ${{ inputs.splits }}
        LAUNCH_GROUP: ${{ inputs.group }}
        LAUNCH_LEASE: ${{ inputs.lease }}
        LAUNCH_EXECUTABLE: ${{ inputs.executable }}
        LAUNCH_RUN_DIR: ${{ steps.name.outputs.run-dir }}
      run: |
        words=()
        add_option() { [ -z "$2" ] || words+=("--$1=$2"); }
        add_words() {
          # xargs reads quotes as a shell does, and expands nothing.
          local text=${2//$'\\\n'/ } word
          xargs true <<<"$text" || { echo "slurm-launch: the input '$1' has a quote that is not closed"; exit 4; }
          while IFS= read -r -d '' word; do words+=("$word"); done < <(xargs -r printf '%s\0' <<<"$text")
        }
        add_option config "$LAUNCH_CONFIG"
        add_option profile "$LAUNCH_PROFILE"
        add_option ssh "$LAUNCH_SSH"
        add_option splits "$LAUNCH_SPLITS"
        add_option group "$LAUNCH_GROUP"
        add_words options "$LAUNCH_OPTIONS"
        # A --lease among the options takes the place of the input's default.
        [[ " ${words[*]} " =~ \ --lease[=\ ] ]] || add_option lease "$LAUNCH_LEASE"
        words+=("--run-dir=$LAUNCH_RUN_DIR" --no-detach --)
        add_words command "$LAUNCH_COMMAND"
        # exec, because the runner signals only this process when the workflow is cancelled.
        exec "$LAUNCH_EXECUTABLE" run "${words[@]}" 2>&1

    - id: keep
      name: Keep the reports
      if: always() && steps.name.outputs.run-dir != ''
      shell: bash
      env:
        LAUNCH_EXECUTABLE: ${{ inputs.executable }}
        LAUNCH_RUN_DIR: ${{ steps.name.outputs.run-dir }}
        LAUNCH_DIRECTORY: ${{ inputs.working-directory }}
      run: |
        [ -e "$LAUNCH_RUN_DIR/run.json" ] || exit 0
        reports=$GITHUB_WORKSPACE/slurm-launch-reports/${LAUNCH_RUN_DIR##*/}
        cd "$LAUNCH_DIRECTORY"
        # A client that was killed outright has not cancelled its job.
        [ -e "$LAUNCH_RUN_DIR/result.json" ] || "$LAUNCH_EXECUTABLE" cancel "$LAUNCH_RUN_DIR" || true
        mkdir -p "$reports"
        for path in "$LAUNCH_RUN_DIR"/*; do
          case ${path##*/} in
            private | staged | tmp) ;;
            *) cp -RP "$path" "$reports" ;;
          esac
        done
        echo "reports=$reports" >>"$GITHUB_OUTPUT"
        [ -e "$reports/result.json" ] || exit 0
        sed -n 's/^  "outcome": "\([a-z-]*\)",$/outcome=\1/p' "$reports/result.json" >>"$GITHUB_OUTPUT"
