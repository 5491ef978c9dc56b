# Turns the link that the kubelet dials. It works without the crilens binary, which may be what is broken.
set -eu

runtime='{{.Runtime}}'
image='{{.Image}}'
link='{{.Link}}'
started={{.RunDir}}/started

# point LINK TARGET replaces a link in one step.
point() {
	mkdir -p "${1%/*}"
	ln -sfn "$2" "$1.$$"
	mv -fT "$1.$$" "$1"
}

# turn RUNTIME IMAGE also leaves crilens a note of where the kubelet went before it.
turn() {
	point {{.DirectRuntime}} "$runtime"
	point "$link" "$1"
	if [ -n "$image" ]; then
		point {{.DirectImage}} "$image"
		point {{.ImageLink}} "$2"
	else
		rm -f {{.DirectImage}}
	fi
}

direct() { turn "$runtime" "$image"; }

# A crash has no job, and a restart has one of another type.
being_stopped() {
	systemctl list-jobs --no-legend --full crilens.service | grep -q ' stop '
}

case "${1-}" in
direct)
	direct
	;;
ensure)
	[ -L "$link" ] || direct
	;;
started)
	if [ -e {{.BypassFile}} ]; then direct; else turn {{.ProxySocket}} {{.ProxySocket}}; fi
	touch "$started"
	;;
stopping)
	# Before the relay sends its clients away, so that they find the runtime.
	if being_stopped; then direct; fi
	;;
stopped)
	# A relay that never became ready gets no more calls, however long systemd keeps trying.
	[ -e "$started" ] || direct
	rm -f "$started"
	# Left open, the socket would start the service again at the next call.
	if being_stopped; then
		direct
		systemctl stop --no-block crilens.socket
	fi
	;;
*)
	echo "usage: sh $0 direct|ensure|started|stopping|stopped" >&2
	exit 2
	;;
esac
