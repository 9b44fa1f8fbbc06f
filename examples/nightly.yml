# A GitHub Actions workflow that replays a trace every night, and fails if the machine has become slower at it.
# Copy it to .github/workflows/, and set the variables under `env`.
name: Nightly replay

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this run the baseline
        type: boolean

permissions:
  contents: read

# Two replays at once would slow each other down.
concurrency: nightly-replay

env:
  # What pip installs: a checkout of commtrace, or a wheel.
  PACKAGE: .
  # --strict fails unless the runner has a GPU for each of its ranks.
  TRACE: examples/fsdp-8-ranks.msgpack
  REPLAY_OPTIONS: --backend nccl --repeat 5
  GATES: --threshold 5 --bandwidth-threshold 10 --memory-threshold 10
  # A folder that outlives the job, under the runner's home. It holds the baseline, which stays as it is until a run is
  # accepted: against the night before, a loss of 1% a night would never show.
  STORE: commtrace-nightly

defaults:
  run:
    shell: bash

jobs:
  replay:
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4

      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          # A replay needs NCCL, and no torch. Leave this NCCL out to test the machine's own.
          "$RUNNER_TEMP/venv/bin/pip" install "$PACKAGE" nvidia-nccl-cu12
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      # Several runs a side let compare measure the noise between runs.
      - name: Replay
        run: |
          read -ra options <<< "$REPLAY_OPTIONS"
          mkdir tonight
          for run in 1 2 3 4 5; do
            replay "$TRACE" "${options[@]}" --strict -o "tonight/$run.msgpack"
          done

      - name: Keep a baseline, on the first night or on request
        env:
          ACCEPT: ${{ inputs.accept }}
        run: |
          if [ "$ACCEPT" = true ] || [ ! -d ~/"$STORE/baseline" ]; then
            mkdir -p ~/"$STORE/baseline"
            cp tonight/*.msgpack ~/"$STORE/baseline"
            echo "This run is the new baseline, so it is compared with itself." >> "$GITHUB_STEP_SUMMARY"
          fi

      - name: Compare
        run: |
          read -ra gates <<< "$GATES"
          commtrace compare --base ~/"$STORE"/baseline/*.msgpack --new tonight/*.msgpack "${gates[@]}" --strict \
            --junit tonight/junit.xml --prometheus tonight/metrics.prom --markdown - >> "$GITHUB_STEP_SUMMARY"

      - name: Draw the dashboard
        if: ${{ !cancelled() }}
        run: commtrace dashboard ~/"$STORE"/baseline/*.msgpack tonight/*.msgpack -o tonight/dashboard.html

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: tonight
          path: tonight
