# shellcheck shell=bash
# The start-up file of a bash kernel. The server types one line for each cell.
set +o history +o histexpand +o monitor
unset HISTFILE MAILCHECK
PS1='' PS2=''

# Moved out of the way of the descriptors that scripts and bash itself use.
read -r events lifeline <<<"$POSTERN_PIPES"
exec 253>&"$events" {events}>&- 252<&"$lifeline" {lifeline}<&-
unset POSTERN_PIPES events lifeline

__postern_cell='' __postern_restore='' __postern_prelude=''

__postern_send() {
    builtin printf '\n{"type": "%s"%s}\n' "$1" "${2-}" >&253
}

# Exports a variable until the cell ends.
__postern_lend() {
    __postern_restore+="unset $1; ${!1+${!1@A}}"$'\n'
    export "$1=$2"
}

__postern_begin() {
    __postern_cell=$1
    __postern_send started ", \"cell\": $1"
}

# `set -x` is for the cell's commands alone, so it is off until the next one begins.
__postern_pause_trace() {
    __postern_prelude=''
    if [[ $- == *x* ]]; then __postern_prelude='set -x; '; fi
    set +x
}

__postern_end() {
    [[ -n $__postern_cell ]] || return 0
    __postern_pause_trace
    if ((__postern_status != 0)); then
        local value="\"value\": \"exit status $__postern_status\""
        __postern_send error ", \"name\": \"CalledProcessError\", $value, \"traceback\": \"\""
    fi
    __postern_send "done" ", \"cell\": $__postern_cell"
    __postern_cell=''
}

# A prompt also follows an interrupt. The variables are restored outside any function, where
# `declare` is global.
__postern_status=0
# shellcheck disable=SC2016  # expanded at each prompt
PROMPT_COMMAND='{
    __postern_status=$?
    eval "$__postern_restore"
    __postern_restore=
    __postern_end
} 2>/dev/null'
readonly PROMPT_COMMAND
__postern_send ready
