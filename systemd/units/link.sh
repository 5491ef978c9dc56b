# Turns the link that the kubelet dials. It works without the crilens binary, which may be what is broken, and without
# a free inode: while a link leads to the relay, a spare that leads to the runtime lies beside it, to be renamed over it.
# It starts few processes, since on an overloaded node each can take a second of the unit's time limit.
set -u

runtime='@Runtime@'
image='@Image@'
link='@Link@'
image_link='@ImageLink@'
proxy='@ProxySocket@'
started='@RunDir@/started'

# names LINK TARGET tests the text of a link.
names() { [ -L "$1" ] && [ "$(readlink "$1")" = "$2" ]; }

# leads LINK TARGET tests where a link ends, which takes no process as long as the target exists.
leads() {
	if [ -e "$2" ]; then [ "$1" -ef "$2" ]; else names "$1" "$2"; fi
}

# point LINK TARGET makes a link, or replaces it in one step. It needs an inode.
point() {
	[ -d "${1%/*}" ] || mkdir -p "${1%/*}" || return
	[ ! -L "$1" ] && ln -sn "$2" "$1" 2>/dev/null && return
	ln -sfn "$2" "$1.$$" && mv -fT "$1.$$" "$1"
}

# force LINK TARGET is point that, as a last resort, takes the inode of the link that it replaces.
force() { point "$1" "$2" || { rm -f "$1" && ln -sn "$2" "$1"; }; }

# to_runtime LINK TARGET tests the link a second time because several units may turn it at once, and one gets the spare.
to_runtime() {
	leads "$1" "$2" && return
	leads "$1.spare" "$2" && mv -fT "$1.spare" "$1" && return
	leads "$1" "$2" || force "$1" "$2"
}

# to_relay LINK TARGET leaves the link alone unless the way back to TARGET is ready.
to_relay() {
	leads "$1.spare" "$2" || point "$1.spare" "$2" || return
	leads "$1" "$proxy" || point "$1" "$proxy"
}

# note tells crilens where the kubelet went before it. It comes after a turn, and cannot fail one.
note() {
	names @DirectRuntime@ "$runtime" || force @DirectRuntime@ "$runtime"
	if [ -n "$image" ]; then
		names @DirectImage@ "$image" || force @DirectImage@ "$image"
	elif [ -L @DirectImage@ ]; then
		rm -f @DirectImage@
	fi
}

# turn to_runtime|to_relay tries both links, and fails if either did.
turn() {
	failed=0
	"$1" "$link" "$runtime" || failed=1
	[ -z "$image" ] || "$1" "$image_link" "$image" || failed=1
	note
	return $failed
}

# A crash has no job, and a restart has one of another type.
being_stopped() {
	case $(systemctl list-jobs --no-legend --full crilens.service) in
	*' stop '*) return 0 ;;
	*) return 1 ;;
	esac
}

case "${1-}" in
direct)
	turn to_runtime
	;;
ensure)
	[ -L "$link" ] || turn to_runtime
	;;
started)
	if [ -e @BypassFile@ ]; then turn to_runtime; else turn to_relay; fi && true >"$started"
	;;
stopping)
	# Before the relay sends its clients away, so that they find the runtime.
	if being_stopped; then turn to_runtime; fi
	;;
stopped)
	status=0
	# A relay that never became ready gets no more calls, however long systemd keeps trying.
	if [ -e "$started" ]; then rm -f "$started"; else turn to_runtime; fi || status=1
	# Left open, the socket would start the service again at the next call.
	if being_stopped; then
		turn to_runtime || status=1
		systemctl stop --no-block crilens.socket || status=1
	fi
	exit $status
	;;
*)
	echo "usage: sh $0 direct|ensure|started|stopping|stopped" >&2
	exit 2
	;;
esac
