# Becomes the node's PID 1: the host's systemd, with none of the host's units and no way to the host's kernel settings.
set -eu
[ $$ = 1 ]

for dir in /etc/systemd /usr/lib/systemd/system /usr/lib/systemd/system-*generators /usr/lib/systemd/system.conf.d \
	/usr/local/lib/systemd; do
	[ ! -d "$dir" ] || mount -t tmpfs -o mode=755 tmpfs "$dir"
done

# The network's settings are the node's own, and the CNI plugins change them.
mount --rbind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys

# systemd adds links to /dev and resets the console.
mkdir /run/lab/dev
mount -t tmpfs -o mode=755 tmpfs /run/lab/dev
cp -ax /dev/. /run/lab/dev
rm -f /run/lab/dev/console /run/lab/dev/tty[0-9]* /run/lab/dev/log /run/lab/dev/watchdog*
mount --bind /dev/pts /run/lab/dev/pts
mount --rbind /run/lab/dev /dev

rm -f /etc/hostname
echo 1ab01ab01ab01ab01ab01ab01ab01ab0 >/etc/machine-id
printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nForwardToWall=no\n' >/etc/systemd/journald.conf
mkdir /etc/systemd/system

cd /usr/lib/systemd/system
for target in sysinit basic sockets shutdown; do
	printf '[Unit]\nDefaultDependencies=no\n' >$target.target
done
printf '[Unit]\nDefaultDependencies=no\nWants=systemd-journald.service\n' >multi-user.target
cat >systemd-journald.socket <<END
[Unit]
DefaultDependencies=no
[Socket]
ListenStream=/run/systemd/journal/stdout
ListenDatagram=/run/systemd/journal/socket
PassCredentials=yes
END
cat >systemd-journald.service <<END
[Unit]
DefaultDependencies=no
Requires=systemd-journald.socket
After=systemd-journald.socket
[Service]
Type=notify
ExecStart=/usr/lib/systemd/systemd-journald
StandardOutput=null
END

cd /
exec /usr/lib/systemd/systemd --system --unit=multi-user.target --log-target=journal --show-status=no
