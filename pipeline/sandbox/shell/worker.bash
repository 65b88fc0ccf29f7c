# Sets up the shell that runs the commands. It is interactive because only then does SIGINT drop a
# whole command line, loops and functions included, and leave the shell as it was.
unset __pr_script HISTFILE
export -n __pr_died
exec 98>&1
BASH_ARGV0=bash

# Prints the commands that give another shell this one's state. Its options come last, since they could
# disturb the others. Those that would end it, or change how it reads its input, are left out.
__pr_describe() {
    builtin shopt -p
    builtin declare -p
    builtin declare -f
    builtin alias -p
    builtin umask -p
    builtin local __pr_each
    for ((__pr_each = ${#DIRSTACK[@]} - 1; __pr_each > 0; __pr_each--)); do
        builtin printf 'builtin pushd -n -- %q\n' "${DIRSTACK[__pr_each]}"
    done
    builtin printf 'builtin cd -- %q\n' "${PWD-}"
    builtin printf 'OLDPWD=%q\n' "${OLDPWD-}"
    for __pr_each in n s v t; do
        builtin printf 'builtin ulimit -S%s ' "$__pr_each"
        builtin ulimit "-S$__pr_each"
    done
    builtin trap -p HUP TERM USR2 ERR  # the others are how a command is stopped and the shell is saved
    builtin shopt -po allexport braceexpand errtrace functrace hashall keyword noclobber noglob nounset \
        physical pipefail posix verbose xtrace || builtin :
    builtin echo '# the whole state'
}
__pr_save() {
    __pr_describe >|/dev/shm/.shell-state
}
__pr_begin() {
    builtin local -
    builtin set +fC
    __pr_died= __pr_busy=1
    builtin echo /proc/[0-9]* >/dev/shm/.shell-before
}
__pr_end() {
    builtin set +e  # a `set -e` meant for one command would end the shell in a later one
    builtin set -- "${__pr_died:-$1}" "$2"
    builtin unset __pr_died __pr_busy PROMPT_COMMAND
    __pr_save
    builtin printf '\0%s %d\0' "$2" "$1" >&98
}
readonly -f __pr_describe __pr_save __pr_begin __pr_end
trap '[[ ${__pr_busy-} ]] && builtin kill -INT $$' USR1

if [[ -s /dev/shm/.shell-state ]]; then  # the last worker exited or was killed
    set -- "$__pr_died"
    source /dev/shm/.shell-state </dev/null >/dev/null
    __pr_died=$1
    set --
else
    eval "$__pr_setup" </dev/null >/dev/null
fi
unset __pr_setup
trap '__pr_save 2>/dev/null' EXIT
