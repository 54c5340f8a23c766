# Starts a command in a run's sandbox: FOLDER HISTORY RESUME [FILE CONTENT]... -- COMMAND...
folder=$1 history=$2 resume=$3
shift 3
while [ "$1" != -- ]; do
    file=$HOME/$1
    if [ ! -e "$file" ]; then
        [ -d "${file%/*}" ] || mkdir -p "${file%/*}"
        printf %s "$2" >"$file"
    fi
    shift 2
done
shift
export PATH="$HOME/.agent/bin:$PATH"
# The folder may be one that is ignored, and so was not copied.
[ ! -d "./$folder" ] || cd "./$folder" || exit
# shellcheck disable=SC2086  # a pattern, and a list of words
if [ -n "$history" ] && ls -d "$HOME"/$history >/dev/null 2>&1; then set -- "$@" $resume; fi
exec "$@"
