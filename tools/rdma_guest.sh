#!/bin/bash
# Runs a command in a QEMU guest that has a software RDMA device, and returns its output and exit status.
#
#   rdma_guest.sh 'ibv_devinfo'                  one argument is a shell command line
#   rdma_guest.sh build/kvlane doctor            several are a program and its arguments
#
# It needs Debian and apt's lists, but no KVM, no RDMA in the host's kernel and no installing: the packages are
# unpacked under $RIG. The guest has no network card. It sees the host's files through a throw-away overlay, so
# nothing that it writes reaches the host, except under /run/out, which is $OUT. It starts in the current directory.
#
# In the guest, eth0 is a dummy device with 10.77.0.1 and carries the Soft-RoCE device rxe0. With DEVICES=2, eth1 has
# 10.77.1.1 and rxe1.
set -euo pipefail

: "${RIG:=${XDG_CACHE_HOME:-$HOME/.cache}/kvlane/rdma-guest}"
: "${KERNEL:=}"      # A linux-image package. By default, that of linux-image-amd64.
: "${DEVICES:=1}"
: "${MEMORY:=4G}"
: "${CPUS:=1}"
: "${LIMIT:=600}"    # Seconds for the whole run. Past it, the status is 124.
: "${OUT:=}"         # A host folder for /run/out. The kernel's console goes to console.log in it.
(($# > 0)) || { sed -n '2,12s/^# \?//p' "$0" >&2; exit 2; }

unpack() {  # folder package...
  local to=$1 debs deb
  shift
  debs=$(mktemp -d)
  chmod 755 "$debs"
  mkdir -p "$to"
  if (($# > 0)); then
    (cd "$debs" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@")
    for deb in "$debs"/*.deb; do dpkg -x "$deb" "$to"; done
  fi
  rm -r "$debs"
  touch "$to/.done"
}

tools=$RIG/tools
if [[ ! -e $tools/.done ]]; then
  wanted=(qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers ibverbs-utils)
  # Those that the host lacks, and the ones that are used by their path under $tools.
  mapfile -t packages < <({
    apt-get -s --no-install-recommends install "${wanted[@]}" | awk '/^Inst/ {print $2}'
    printf '%s\n' qemu-system-x86 qemu-system-common qemu-system-data seabios busybox-static kmod
  } | sort -u)
  unpack "$tools" "${packages[@]}"
fi
libraries=$tools/usr/lib/x86_64-linux-gnu:$tools/lib/x86_64-linux-gnu
busybox=$(find "$tools/bin" "$tools/usr/bin" -name busybox -type f -print -quit 2>/dev/null || true)
kmod=$(find "$tools/bin" "$tools/usr/bin" -name kmod -type f -print -quit 2>/dev/null || true)
kmod() { (LD_LIBRARY_PATH=$libraries exec -a "$1" "$kmod" "${@:2}"); }

[[ -n $KERNEL ]] || KERNEL=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2; exit}')
release=${KERNEL#linux-image-}
kernel=$RIG/$release
if [[ ! -e $kernel/initrd ]]; then
  [[ -e $kernel/.done ]] || unpack "$kernel" "$KERNEL"
  [[ -e $kernel/lib ]] || ln -s usr/lib "$kernel/lib"
  kmod depmod -b "$kernel" "$release"
  root=$(mktemp -d)
  mkdir -p "$root"/{bin,modules,proc,dev,host,scratch,new}
  cp "$busybox" "$root/bin/busybox"
  # rxe asks the crypto API for crc32 by name, which depmod can't know.
  for module in virtio_pci virtio_console 9pnet_virtio 9p overlay dummy veth ib_uverbs rdma_ucm crc32_generic rdma_rxe; do
    kmod modprobe -d "$kernel" -S "$release" -C /dev/null --show-depends "$module" || [[ $module == crc32_generic ]]
  done | awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r file; do
    plain=$(basename "${file%.xz}")
    if [[ $file == *.xz ]]; then "$busybox" xzcat "$file"; else cat "$file"; fi >"$root/modules/$plain"
    echo "$plain"
  done >"$root/modules/order"
  cat >"$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in $(cat /modules/order); do insmod "/modules/$module"; done
nine=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$nine,ro,cache=loose" host /host
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/shm /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t devpts pts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
for stream in 0:in 1:out 2:err; do ln -s "/proc/self/fd/${stream%:*}" "/new/dev/std${stream#*:}"; done
mount -t tmpfs run /new/run
mkdir /new/run/out /new/run/job
mount -t 9p -o "$nine" out /new/run/out
mount -t 9p -o "$nine" job /new/run/job
cp /bin/busybox /new/run/busybox
exec switch_root /new /bin/bash /run/job/start
INIT
  chmod +x "$root/init"
  (cd "$root" && find . | "$busybox" cpio -o -H newc 2>/dev/null) >"$kernel/initrd.new"
  mv "$kernel/initrd.new" "$kernel/initrd"
  rm -r "$root"
fi

job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
[[ -n $OUT ]] || OUT=$job/out
mkdir -p "$OUT"
if (($# == 1)); then printf '%s\n' "$1"; else printf '%q ' "$@"; fi >"$job/command"
{
  printf 'tools=%q devices=%q directory=%q\n' "$tools" "$DEVICES" "$PWD"
  printf 'export PATH=%q HOME=%q\n' "$PATH:/usr/sbin:/sbin:$tools/usr/bin:$tools/bin:$tools/sbin" "$HOME"
  cat <<'START'
# Libraries that the host lacks go where the loader looks, so that a command may set LD_LIBRARY_PATH as it likes.
[[ -d /etc/libibverbs.d ]] || ln -s "$tools/etc/libibverbs.d" /etc/
for folder in "$tools"/{usr/,}lib/x86_64-linux-gnu; do
  [[ -d $folder ]] && ln -s "$folder"/* /usr/lib/x86_64-linux-gnu/ 2>/dev/null
done
run() {
  /run/busybox hostname guest
  echo '127.0.0.1 localhost guest' >/etc/hosts
  ip link set lo up || return 125
  for ((i = 0; i < devices; ++i)); do
    ip link add "eth$i" mtu 4200 type dummy && ip address add "10.77.$i.1/24" dev "eth$i" &&
      ip link set "eth$i" up || return 125
    rdma link add "rxe$i" type rxe netdev "eth$i" || return 125
  done
  chmod 666 /dev/infiniband/*  # As rdma-core's udev rules do.
  ulimit -l unlimited
  ulimit -n 65536
  export UCX_UD_VERBS_ETH_DGID_CHECK=n  # Or UCX 1.13 drops what Soft-RoCE delivers.
  cd "$directory" && bash /run/job/command
}
exec 3>"$(echo /dev/vport*p1)"
run </dev/null > >(exec cat >&3) 2>&1
echo $? >/run/job/status
sleep 0.3
/run/busybox poweroff -f
START
} >"$job/start"

share() { echo "local,path=$2,mount_tag=$1,security_model=none,multidevs=remap${3:-}"; }
status=0
LD_LIBRARY_PATH=$libraries QEMU_MODULE_DIR=$tools/usr/lib/x86_64-linux-gnu/qemu \
  timeout -k 5 "$LIMIT" "$tools/usr/bin/qemu-system-x86_64" \
  -L "$tools/usr/share/qemu" -L "$tools/usr/share/seabios" \
  -accel tcg -cpu max -smp "$CPUS" -m "$MEMORY" -nodefaults -nic none -display none -no-reboot \
  -kernel "$kernel/boot/vmlinuz-$release" -initrd "$kernel/initrd" \
  -append "console=ttyS0 loglevel=5 panic=-1 mitigations=off tsc=reliable cryptomgr.notests" \
  -serial "file:$OUT/console.log" \
  -device virtio-serial-pci -chardev stdio,id=output,signal=off -device virtserialport,chardev=output,nr=1 \
  -virtfs "$(share host / ,readonly=on)" -virtfs "$(share out "$OUT")" -virtfs "$(share job "$job")" \
  < <(exec tail -f --pid=$$ /dev/null) || status=$?
[[ -s $job/status ]] && exit "$(<"$job/status")"
echo "rdma_guest.sh: the guest ended before its command did; the end of its console:" >&2
tail -n 40 "$OUT/console.log" >&2
exit $((status == 124 ? 124 : 125))
