# Runs in a run's sandbox, where the repository is the agent's and may run anything:
# FOLDER START_COMMIT START_TREE MESSAGE, with the commits that the host has on stdin.
# Commits what is uncommitted. Prints `COMMIT NAME` for each line of work, an empty line, and a pack.
set -eu
cd "./$1"
start_commit=$2 start_tree=$3 message=$4
[ -e .git ] || { echo "its .git is gone" >&2 && exit 1; }
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.quotePath=false "$@"; }

known=$(git cat-file --batch-check='%(objecttype) ^%(objectname)' | sed -n 's/^commit //p')
# Whatever held it has been killed.
rm -f .git/index.lock
# Git would add a new repository within this one as a mere link. One entry makes it a folder.
git ls-files --others --exclude-standard | sed -n 's,/$,,p' | while IFS= read -r nested; do
    git update-index --add --cacheinfo "100644,$(git hash-object -w /dev/null),$nested/.postern"
done
git add --all
tree=$(git write-tree)
head=$(git rev-parse --quiet --verify HEAD) || head=
if [ "$head $tree" != "$start_commit $start_tree" ] &&
    { [ -z "$head" ] || [ "$tree" != "$(git rev-parse 'HEAD^{tree}')" ]; }; then
    head=$(git commit-tree --no-gpg-sign ${head:+-p "$head"} -m "$message" "$tree")
    git update-ref -m "$message" HEAD "$head"
fi

tips=$(
    [ -z "$head" ] || echo "$head HEAD"
    git for-each-ref --format='%(objectname) %(refname:short)' refs/heads refs/stash |
        grep -vFf .git/postern-start | while read -r commit name; do
        git merge-base --is-ancestor "$commit" "$head" 2>/dev/null || echo "$commit $name"
    done
)
[ -n "$tips" ] || exit 0
printf '%s\n\n' "$tips"
# shellcheck disable=SC2046,SC2086  # lists of words
printf '%s\n' $(echo "$tips" | cut -d ' ' -f 1) $known | git pack-objects --quiet --revs --stdout
