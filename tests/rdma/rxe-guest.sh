#!/bin/bash
# rxe-guest.sh CMD [ARG...]
# Runs a host command in a software-emulated guest that has Soft-RoCE; returns its exit status.
# 123: its kernel panicked. 124: timed out. 125: its set-up failed. stdout and stderr stay separate; stdin is /dev/null.
# The guest sees the host's root READ-ONLY, same cwd. It has no NIC. Writable: $TMPDIR (=/run/tmp), /run,
# /dev/shm, /tmp (an overlay that ends with the guest), and RXE_RW.
# Devices: rxe0 = 192.0.2.1, rxe1 = 192.0.2.2 (a veth pair; RoCEv2 IPv4 GID index 1).
# Needs: qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers.
#   RXE_KERNEL   Debian meta-package (linux-image-6.12-amd64 if apt has it, else linux-image-amd64; not -cloud)
#   RXE_CACHE    where the kernel is unpacked (build/rxe-guest)
#   RXE_TIMEOUT  seconds (300)
#   RXE_CPUS (2) RXE_MEM (2048, MiB) RXE_CPU (max) RXE_APPEND   more kernel arguments
#   RXE_RW       one host folder shared read-write at the same path
#   RXE_ENV      names of variables to pass in     RXE_MODULES  more modules to load
#   RXE_LOG      keep the kernel's console in this file
set -euo pipefail
die() { echo "rxe-guest: $*" >&2; exit 125; }
[ $# -gt 0 ] || die "usage: $0 CMD [ARG...]"
PATH=$PATH:/usr/sbin:/sbin
[ "$(uname -m)" = x86_64 ] || die "the guest runs this host's programs, so the host must be x86-64"
kernels=${RXE_KERNEL:-linux-image-6.12-amd64 linux-image-amd64}
cache=$(realpath -m "${RXE_CACHE:-$(dirname "$0")/../../build/rxe-guest}")
k=$cache/${RXE_KERNEL:-default}
mkdir -p "$cache"

# Sets pkg to the first of the kernels that apt can fetch into $k.
download() {
	local meta
	for meta in $kernels; do
		pkg=$(apt-cache depends "$meta" 2>/dev/null | awk '/Depends: linux-image/ && !n++ {print $2}')
		[ -n "$pkg" ] && (cd "$k" && apt-get -qq download "$pkg" >&2) && return
	done
	return 1
}

unpack() {
	local pkg ver
	rm -rf "$k"; mkdir -p "$k"
	echo "Fetching the guest's kernel into $k" >&2
	if ! download; then # apt's lists are missing or stale
		if [ "$(id -u)" = 0 ]; then apt-get -qq update; else sudo apt-get -qq update; fi >&2
		download || die "apt can fetch none of: $kernels; name a kernel's meta-package in RXE_KERNEL"
	fi
	dpkg -x "$k"/*.deb "$k"
	rm "$k"/*.deb
	ver=${pkg#linux-image-}
	[ -d "$k/lib/modules" ] || ln -s usr/lib "$k/lib"
	depmod -b "$k" "$ver"
	echo "$ver" >"$k/version"
}

make_initrd() {
	local ver r=$k/initramfs m
	ver=$(<"$k/version")
	rm -rf "$r"
	mkdir -p "$r"/{bin,mod,dev,host}
	cp /bin/busybox "$r/bin/"
	# crc32_generic is asked for at run time by rdma_rxe, and is in no dependency list.
	modprobe -d "$k" -S "$ver" -a --show-depends virtio_pci virtio_console 9pnet_virtio 9p \
		overlay crc32_generic veth rdma_rxe rdma_ucm | awk '$1=="insmod" && !s[$2]++ {print $2}' |
		while read -r m; do
			xz -dcf "$m" >"$r/mod/$(basename "$m" .xz)"
			basename "$m" .xz >>"$r/mod/order"
		done
	cat >"$r/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
set -e
mount -t devtmpfs dev /dev
for m in $(cat /mod/order); do insmod /mod/$m; done
o=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $o,ro,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount --move /dev /host/dev
mkdir -p /host/dev/shm /host/dev/pts
mount -t tmpfs shm /host/dev/shm
mount -t devpts pts /host/dev/pts
ln -s /proc/self/fd /host/dev/fd
ln -s fd/0 /host/dev/stdin; ln -s fd/1 /host/dev/stdout; ln -s fd/2 /host/dev/stderr
mount -t tmpfs run /host/run
mkdir -m 1777 /host/run/tmp /host/run/job
# An overlay and not a tmpfs, which would hide a checkout that lies under /tmp.
mkdir -m 1777 /host/run/tmp-upper /host/run/tmp-work
mount -t overlay -o lowerdir=/host/tmp,upperdir=/host/run/tmp-upper,workdir=/host/run/tmp-work tmp /host/tmp
mount -t 9p -o $o job /host/run/job
exec switch_root /host /bin/bash /run/job/stage2
INIT
	chmod +x "$r/init"
	(cd "$r" && find . | cpio -o -H newc --quiet) >"$k/initrd.new"
	mv "$k/initrd.new" "$k/initrd"
}
{ flock 9; [ -s "$k/version" ] || unpack; [ "$k/initrd" -nt "$0" ] || make_initrd; } 9>"$cache/lock"
ver=$(<"$k/version")

job=$(mktemp -d "$cache/job.XXXXXX")
pid=
trap '[ -z "$pid" ] || { kill "$pid"; wait "$pid"; } 2>/dev/null || :; rm -rf "$job"' EXIT
trap 'exit 130' INT; trap 'exit 143' TERM
rw=${RXE_RW:+$(readlink -f "$RXE_RW")}
{
	printf 'export PATH=%q HOME=/run/tmp TMPDIR=/run/tmp RXE_GUEST=1\n' "$PATH"
	printf 'k=%q rw=%q cwd=%q mods=%q\n' "$k" "$rw" "$PWD" "${RXE_MODULES:-}"
	for v in ${RXE_ENV:-}; do [ -z "${!v+x}" ] || printf 'export %s=%q\n' "$v" "${!v}"; done
	printf 'cmd=('; printf ' %q' "$@"; echo ' )'
	cat <<'STAGE2'
trap 'echo o >/proc/sysrq-trigger; sleep 10' EXIT
set -e
printf '#!/bin/sh\nexec /sbin/modprobe -d %s "$@"\n' "$k" >/run/modprobe
chmod +x /run/modprobe; echo /run/modprobe >/proc/sys/kernel/modprobe
[ -z "$mods" ] || /run/modprobe -a $mods
[ -z "$rw" ] || mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 rw "$rw"
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
# Both ends are local addresses: without accept_local, ARP between rxe0 and rxe1 goes unanswered.
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
ip -b - <<E
link set lo up
link add v0 mtu 4200 type veth peer name v1 mtu 4200
addr add 192.0.2.1/24 dev v0
addr add 192.0.2.2/24 dev v1
link set v0 up
link set v1 up
E
rdma link add rxe0 type rxe netdev v0
rdma link add rxe1 type rxe netdev v1
ulimit -l unlimited -n 20000
for p in /sys/class/virtio-ports/*; do read -r n <"$p/name"; declare "port_$n=/dev/${p##*/}"; done
cd "$cwd"
set +e
# A virtio port opens once only: put pipes in front, so that `>/dev/stderr` works.
exec 3> >(exec cat >"$port_out"); a=$!
exec 4> >(exec cat >"$port_err"); b=$!
setsid -w "${cmd[@]}" </dev/null >&3 2>&4 3>&- 4>&-
rc=$?
exec 3>&- 4>&-
# Drain the output, but do not wait long on a daemon that the command left behind.
for _ in {1..40}; do [ -d /proc/$a ] || [ -d /proc/$b ] || break; sleep 0.05; done
echo $rc >/run/job/rc
STAGE2
} >"$job/stage2"

log=${RXE_LOG:-$job/console}
more=()
[ -z "$rw" ] || more=(-virtfs "local,path=$rw,mount_tag=rw,security_model=none")
exec 5> >(exec cat); a=$!
exec 6> >(exec cat >&2); b=$!
# One thread runs all the guest's processors. With a thread each, QEMU can go on running its old
# translation of code that the kernel has just patched, and the guest dies of a stale int3.
timeout -k 5 "${RXE_TIMEOUT:-300}" qemu-system-x86_64 -accel tcg,thread=single -cpu "${RXE_CPU:-max}" \
	-smp "${RXE_CPUS:-2}" -m "${RXE_MEM:-2048}" -nodefaults -nic none -display none -no-reboot \
	-kernel "$k/boot/vmlinuz-$ver" -initrd "$k/initrd" \
	-append "console=ttyS0 loglevel=5 panic=-1 oops=panic mitigations=off cryptomgr.notests no_timer_check ${RXE_APPEND:-}" \
	-serial "file:$log" -device virtio-serial-pci \
	-chardev file,id=out,path=/dev/fd/5 -device virtserialport,chardev=out,name=out \
	-chardev file,id=err,path=/dev/fd/6 -device virtserialport,chardev=err,name=err \
	-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
	-virtfs "local,path=$job,mount_tag=job,security_model=none" "${more[@]}" </dev/null &
pid=$!
exec 5>&- 6>&-
q=0; wait $pid || q=$?
pid=
wait $a $b || :
[ ! -s "$job/rc" ] || exit "$(<"$job/rc")"
tail -n 40 "$log" >&2 || :
case $q in 124 | 137) echo "rxe-guest: timed out" >&2; exit 124 ;; esac
if grep -q 'Kernel panic' "$log"; then echo "rxe-guest: the guest's kernel panicked" >&2; exit 123; fi
die "the guest ended without a status (qemu: $q)"
