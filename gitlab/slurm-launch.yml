# Include this file, and give a job `extends: .slurm-launch`. See docs/ci.md.
#
# The job sets LAUNCH_COMMAND, LAUNCH_OPTIONS, LAUNCH_CONFIG, LAUNCH_PROFILE, LAUNCH_SSH, LAUNCH_SHARDS,
# LAUNCH_LEASE or LAUNCH_EXECUTABLE. None is declared here, where it would hide the pipeline's own value.

.slurm-launch:
  script:
    - |
      executable=${LAUNCH_EXECUTABLE:-slurm-launch}
      run_dir=$CI_PROJECT_DIR/slurm-launch-reports/$CI_JOB_ID
      words=()
      add_option() { [ -z "$2" ] || words+=("--$1=$2"); }
      add_words() {
        # xargs reads quotes as a shell does, and expands nothing.
        local text=${2//$'\\\n'/ } word
        xargs true <<<"$text" || { echo "slurm-launch: $1 has a quote that is not closed"; exit 4; }
        while IFS= read -r -d '' word; do words+=("$word"); done < <(xargs -r printf '%s\0' <<<"$text")
      }
      add_option config "${LAUNCH_CONFIG-}"
      add_option profile "${LAUNCH_PROFILE-}"
      add_option ssh "${LAUNCH_SSH-}"
      # Only when asked: `parallel:matrix` numbers its jobs too, and each of those must run every test.
      case ${LAUNCH_SHARDS:-false} in
        true) words+=("--splits=${CI_NODE_TOTAL:-1}" "--group=${CI_NODE_INDEX:-1}") ;;
        false) ;;
        *) echo "slurm-launch: LAUNCH_SHARDS is true or false; 'parallel' gives the number of shards"; exit 4 ;;
      esac
      add_words LAUNCH_OPTIONS "${LAUNCH_OPTIONS-}"
      # A --lease among the options takes the place of the default.
      [[ " ${words[*]} " =~ \ --lease[=\ ] ]] || add_option lease "${LAUNCH_LEASE-10m}"
      words+=("--run-dir=$run_dir" --no-detach --)
      add_words LAUNCH_COMMAND "${LAUNCH_COMMAND-}"
      code=0
      "$executable" run "${words[@]}" || code=$?
      # A client that was killed outright has not cancelled its job.
      if [ -e "$run_dir/run.json" ] && [ ! -e "$run_dir/result.json" ]; then "$executable" cancel "$run_dir" || true; fi
      (exit "$code")
  artifacts:
    when: always
    paths:
      - slurm-launch-reports/$CI_JOB_ID
    exclude:
      - slurm-launch-reports/*/private/**
      - slurm-launch-reports/*/staged/**
      - slurm-launch-reports/*/tmp/**
    reports:
      junit: slurm-launch-reports/$CI_JOB_ID/junit.xml
