# Runs in a run's sandbox, where the repository is the agent's and may run anything:
# FOLDER START_COMMIT START_TREE MESSAGE. Each line of stdin starts with what it gives:
#   known COMMIT   the host has it
#   start OBJECT   a branch or tag named it when the copy was made
#   link PATH      a submodule that the copy was made with
#   part PATH      one of those that is exported by itself
# Commits what is uncommitted. Prints `tip COMMIT NAME` for each line of work and `left PATH` for
# work that it cannot send, then an empty line and a pack.
set -eu
start_commit=$2 start_tree=$3 message=$4
if [ ! -e "./$1/.git" ]; then
    # A submodule may have been removed, which its parent's export tells.
    [ -z "$1" ] || exec echo
    echo "its .git is gone" >&2
    exit 1
fi
cd "./$1"
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cat >"$scratch/given"
given() { sed -n "s/^$1 //p" "$scratch/given"; }
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.quotePath=false "$@"; }
lines() { tr '\0' '\n'; }
tip() { [ -z "$1" ] || echo "$1 $2" >>"$scratch/tips"; }
left() { printf 'left %s\n' "$1"; }

# Git would add a repository within this one as a mere link. One entry makes it a folder.
unnest() {
    git update-index --add --replace --cacheinfo "100644,$(git hash-object -w /dev/null),$1/.postern"
}
is_submodule() {
    given link | grep -qxF -- "$1" ||
        git config --file .gitmodules --get-regexp '\.path$' 2>/dev/null | cut -d ' ' -f 2- | grep -qxF -- "$1"
}
links() { git ls-files -z --stage | lines | grep -a '^160000 ' | cut -f 2-; }
has_own_work() {
    if [ -e "$1/.git" ]; then
        given part | grep -qxF -- "$1" && return 1
        [ -n "$(git -C "$1" status --porcelain && git -C "$1" rev-list -1 HEAD --branches --not --remotes)" ]
    else
        [ -n "$(ls -A -- "$1" 2>/dev/null)" ]
    fi
}

stage() {
    links | while IFS= read -r path; do
        is_submodule "$path" || { [ ! -d "$path" ] || unnest "$path"; }
    done
    for _ in 1 2 3 4 5 6 7 8; do
        git ls-files -z --others --exclude-standard | lines | sed -n 's,/$,,p' >"$scratch/nested"
        [ -s "$scratch/nested" ] || break
        while IFS= read -r path; do unnest "$path"; done <"$scratch/nested"
    done
    git add --all --sparse
    links | while IFS= read -r path; do
        if has_own_work "$path"; then left "$PWD/$path"; fi
    done
    # A file whose bytes are as they were is unchanged, though git may now want other line ends.
    git diff-index --cached --diff-filter=M HEAD 2>/dev/null | awk '$1 == ":" $2 && $2 ~ /^100/' >"$scratch/changed"
    if [ -s "$scratch/changed" ]; then
        cut -f 2 "$scratch/changed" | git hash-object --no-filters --stdin-paths | paste -d ' ' - "$scratch/changed" |
            awk -F '\t' '{ split($1, old, " ") } old[1] == old[4] { print old[3] " " old[4] "\t" $2 }' |
            git update-index --index-info
    fi
}

# Sets `head`.
commit_all() {
    stage
    tree=$(git write-tree)
    head=$(git rev-parse --quiet --verify HEAD) || head=
    merged=$(git rev-parse --quiet --verify MERGE_HEAD) || merged=
    [ "$head $tree" != "$start_commit $start_tree" ] || [ -n "$merged" ] || return 0
    [ -z "$head" ] || [ -n "$merged" ] || [ "$tree" != "$(git rev-parse 'HEAD^{tree}')" ] || return 0
    head=$(git commit-tree --no-gpg-sign ${head:+-p "$head"} ${merged:+-p "$merged"} -m "$message" "$tree")
    git update-ref -m "$message" HEAD "$head"
    [ -z "$merged" ] || git merge --quit
}

# Whatever held them has been killed.
find .git -path .git/objects -prune -o -name '*.lock' -type f -exec rm -f {} +
: >"$scratch/tips"
root=$(pwd -P)
if [ -d .git/worktrees ]; then
    git worktree list --porcelain | sed -n 's/^worktree //p' | tail -n +2 >"$scratch/trees"
    git worktree list --porcelain | sed -n 's/^HEAD \(.*[1-9a-f].*\)/\1 worktree/p' | tail -n +2 >"$scratch/heads"
    while IFS= read -r path; do
        case $path in "$root"/*) echo "/${path#"$root"/}/" >>.git/info/exclude ;; esac
        if [ -e "$path/.git" ]; then
            cd "$path" && commit_all </dev/null && tip "$head" "${path##*/}" && cd "$root"
        else
            # The agent's home is not shown here, and its /tmp is gone.
            case $path in "$HOME"/*) left "$path" ;; esac
        fi
    done <"$scratch/trees"
    cat "$scratch/heads" >>"$scratch/tips"
fi
commit_all
git for-each-ref --format='%(objectname) %(refname:short)' refs/heads refs/tags >"$scratch/refs"
given start | awk 'FILENAME == "-" { old[$1]; next } !($1 in old)' - "$scratch/refs" | while read -r object name; do
    tip "$(git rev-parse --quiet --verify "$object^{commit}")" "$name"
done
git rev-list --walk-reflogs refs/stash -- 2>/dev/null | sed 's/$/ stash/' >>"$scratch/tips"

# Of the other lines of work, only those that no further one contains.
# shellcheck disable=SC2046  # a list of words
if [ -s "$scratch/tips" ]; then git merge-base --independent ${head:+"$head"} $(cut -d ' ' -f 1 "$scratch/tips"); fi >"$scratch/own"
awk -v head="$head" 'BEGIN { if (head) print "tip", head, "HEAD" }
    FILENAME ~ /own$/ { own[$1] = $1 != head; next }
    own[$1] { own[$1] = 0; print "tip", $0 }' "$scratch/own" "$scratch/tips" >"$scratch/sent"
cat "$scratch/sent"
echo
{
    cut -d ' ' -f 2 "$scratch/sent"
    given known | git cat-file --batch-check='%(objecttype) ^%(objectname)' | sed -n 's/^commit //p'
} | git pack-objects --quiet --revs --stdout
