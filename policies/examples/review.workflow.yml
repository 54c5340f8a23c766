# A GitHub Actions workflow: copy it to .github/workflows/. It tests each file in policies/, and
# fails a pull request that lets a sandbox do anything more, so that a person has to look.
name: Policies
on: pull_request
permissions:
  contents: read

jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # the merge commit, and the base branch as its first parent
      - name: Install Postern
        env:
          TARBALL: ${{ vars.POSTERN_TARBALL_URL }} # where you keep the tarball of `make dist`
        run: |
          mkdir "$RUNNER_TEMP/postern"
          curl -fsSL "$TARBALL" | tar -xz -C "$RUNNER_TEMP/postern" --strip-components=1
          echo "$RUNNER_TEMP/postern" >> "$GITHUB_PATH"
      - name: Test and compare
        run: |
          # The whole base, since a policy may include other files.
          base=$(mktemp -d -p "$RUNNER_TEMP")
          git archive HEAD^ | tar -x -C "$base"
          failed=0
          for policy in policies/*.yaml; do
            echo "== $policy"
            old=$base/$policy
            [ -e "$old" ] || old=none
            postern policy check "$policy" || failed=1
            if grep -q '^tests:' "$policy"; then postern policy test "$policy" || failed=1; fi
            postern policy diff --fail-on-open "$old" "$policy" || failed=1
          done
          exit $failed
