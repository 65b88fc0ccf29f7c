# Process 1 of a sandbox, which nothing inside can kill. It keeps a worker shell reading the host's
# commands, and stops a command when the host signals. Builtins only: forking may be impossible.
(($$ == 1)) || exit  # anywhere else, the processes that it kills would not be the sandbox's
exec 2>/dev/null
set -m  # otherwise the worker and all its children would ignore SIGINT

find_what_the_command_started() {
    local before path pid stat top
    local -a parent=()
    read -r before </dev/shm/.shell-before
    for path in /proc/[0-9]*; do
        stat=
        read -r -d '' stat <"$path/stat"
        set -- ${stat##*) }
        [[ $1 && $1 != Z ]] && parent[${path#/proc/}]=$2
    done
    started=()
    for pid in "${!parent[@]}"; do
        ((pid == 1 || pid == worker)) && continue
        top=$pid
        while ((parent[top] > 1 && parent[top] != worker)); do top=${parent[top]}; done
        [[ " $before " == *" /proc/$top "* ]] || started+=("$pid")  # else an earlier background job's
    done
    ((${#started[@]}))
}
kill_what_the_command_started() {
    local pass
    for pass in {1..50}; do
        find_what_the_command_started && kill -KILL "${started[@]}" || break
    done
}
# Output may wait in a program's buffer, or in a `tail` that it is piped to. So programs are interrupted,
# and those that read from others are left to reach the end. Shells are killed, so that scripts end here.
let_output_drain() {
    local pid other name until=$((SECONDS + 2))
    local -a programs=() shells=()
    find_what_the_command_started && ((${#started[@]} <= 64)) || return
    for pid in "${started[@]}"; do
        for other in "${started[@]}"; do
            [[ -p /proc/$pid/fd/0 && /proc/$pid/fd/0 -ef /proc/$other/fd/1 ]] && continue 2
        done
        read -r name </proc/$pid/comm
        if [[ $name =~ ^(exe|bash|sh|dash)$ ]]; then shells+=("$pid"); else programs+=("$pid"); fi
    done
    kill -KILL "${shells[@]}"
    kill -INT "${programs[@]}"
    while ((SECONDS < until)) && find_what_the_command_started; do :; done
}
trap 'kill -USR1 $worker; let_output_drain; kill_what_the_command_started; printf "\0stopped\0"' USR1
trap 'kill -KILL $worker; kill_what_the_command_started' USR2

# The host sends a blank line before each real one, so anything else is the rest of a dead worker's input.
while IFS= read -r line; do
    [[ $line ]] && continue
    __pr_died=$status __pr_script=$1 PROMPT_COMMAND='unset PROMPT_COMMAND; eval "$__pr_script"' \
        /proc/self/exe --norc --noprofile --noediting +H +m +o history -i <&0 &
    worker=$!
    while wait $worker; status=$?; kill -0 $worker; do :; done
    printf '\0died\0'
done
