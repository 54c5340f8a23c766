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
# shellcheck disable=SC2012,SC2086  # the newest match of a pattern
[ -z "$history" ] || history=$(ls -dt "$HOME"/$history 2>/dev/null | head -n 1)
session=${history##*/}
for word in ${history:+$resume}; do
    # shellcheck disable=SC2016  # as the agent's file spells it
    [ "$word" != '${session}' ] || word=${session%.*}
    set -- "$@" "$word"
done
exec "$@"
