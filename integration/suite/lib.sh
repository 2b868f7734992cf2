# Helpers for the tests' bash scripts. Bash ignores `set -e` inside whatever `until`, `if` or `||`
# is testing, so each helper passes its failures on itself. check_helpers.sh shows that they do.

# same WANT GOT...: the words must be equal. In `same "" $(ls dir)`, ls must also succeed.
same() {
	local substitution=$? want=$1
	shift
	((substitution == 0)) || { echo "a command exited $substitution giving '$*', want '$want'" >&2; return 1; }
	[[ $want == "$*" ]] || { echo "got '$*', want '$want'" >&2; return 1; }
}

# fails PATTERN COMMAND...: the command must fail and say that. It leaves the status in $status.
fails() {
	local pattern=$1 said
	shift
	type "$1" >/dev/null || return
	status=0
	said=$(trap - ERR; "$@" 2>&1) || status=$?
	((status != 0)) && [[ $said =~ $pattern ]] || { echo "$* exited $status saying '$said', want '$pattern'" >&2; return 1; }
}

# eventually COMMAND...: the command must come to succeed.
eventually() {
	local deadline=$((SECONDS + 15 * SLOWDOWN))
	until "$@" 2>/dev/null; do
		((SECONDS < deadline)) || { "$@" && return; echo "never true: $*" >&2; return 1; }
		sleep 0.02
	done
}

# within MILLISECONDS COMMAND...: the command must succeed without waiting for a timeout.
within() {
	local limit=$(($1 * SLOWDOWN)) start=${EPOCHREALTIME/./}
	shift
	"$@"
	local result=$? took=$(((${EPOCHREALTIME/./} - start) / 1000))
	((result == 0)) || return $result
	((took <= limit)) || { echo "$* took $took ms, want at most $limit" >&2; return 1; }
}

# not COMMAND...: the command must answer "no" as grep, cmp and `flock -n` do, with status 1 and
# no complaint. For a command that must give an error, use fails.
not() {
	local said result=0
	{ said=$(trap - ERR; "$@" 2>&1 >&9) || result=$?; } 9>&1
	[[ $result == 1 && -z $said ]] || { echo "$* exited $result saying '$said', want a silent 1" >&2; return 1; }
}

# absent PATH: nothing has that name. `not test -e` would also pass on a dead mount.
absent() { fails "No such file or directory" stat "$1"; }

put() { printf %s "$2" >"$1"; }
ctl() { local mount=$1; shift; shmemfs ctl -d "$mount" "$@"; }
field() { jq -r "$2" "$1/status"; }
is() { [[ $(field "$1" "$2") == "$3" ]]; }

# COMMAND & track: remembers a background job for wait_all. Bash's own list drops jobs that have ended.
tracked=()
track() { tracked+=($!); }

# wait_all: every background job must succeed.
wait_all() {
	local pid
	((${#tracked[@]})) || { echo "no job to wait for: start each with '& track'" >&2; return 1; }
	for pid in $(jobs -rp); do
		[[ " ${tracked[*]} " == *" $pid "* ]] || { echo "job $pid was not started with '& track'" >&2; return 1; }
	done
	wait_tracked
}

wait_tracked() {
	local pid result=0
	for pid in "${tracked[@]}"; do wait "$pid" || result=$?; done
	tracked=()
	return $result
}

# on_every_pe COMMAND...: as `shmemfs run` would.
on_every_pe() {
	local mounts=($MOUNTS) pe tracked=()
	for pe in "${!mounts[@]}"; do
		SHMEMFS_DIR=${mounts[pe]} SHMEMFS_PE=$pe SHMEMFS_NPES=${#mounts[@]} "$@" & track
	done
	wait_tracked
}

clean_job() {
	local file
	fallocate -p -l 8M "$M0/all/heap"
	for file in "$M0"/all/* "$M0"/all/.[!.]*; do
		[[ $file == */heap || ! -e $file ]] || rm "$file"
	done
}

mounts_here() { findmnt -rn -t fuse.shmemfs -o TARGET | grep "^$HOME/" || :; }
unmount_all() { mounts_here | while read -r dir; do fusermount3 -uz "$dir"; done; }
gone() { (($1 > 0)) && [[ ! -e /proc/$1 || $(<"/proc/$1/status") == *State:?Z* ]]; }
nothing_left() { [[ -z $(mounts_here) ]] && not pgrep -f "shmemfs serve .* $HOME/" >/dev/null; }
