#!/usr/bin/env bash
# Runs as root in the virtual machine of test_packages.py, and nowhere else.
set -Eeuo pipefail
export SYSTEMD_PAGER=cat LD_LIBRARY_PATH=/opt/fakes
trap 'echo "Failed at line $LINENO: $BASH_COMMAND"; journalctl -u ndtraced -n 15 -o cat' ERR
cd /tmp

await() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < deadline))
    sleep 0.5
  done
}
unit() { systemctl show --value -p "$1" ndtraced; }
as_user() { setpriv --reuid=daemon --regid=daemon --clear-groups "$@"; }
rank_is() { [[ $(as_user ndtrace-cli status --json 2>&1) == *"\"state\": \"$1\""* ]]; }
restarted() { [[ $(unit NRestarts) == 1 && $(unit ActiveState) == active ]]; }

echo "== Installing starts it, ready and without privileges"
dpkg --install /opt/ndtrace_*.deb
[[ $(unit ActiveState) == active && $(unit StatusText) == Serving ]]
[[ $(stat -c %U /run/ndtrace/control.sock) == ndtrace ]]
grep -q '^Seccomp:.*2' "/proc/$(unit MainPID)/status"
[[ $(unit MemoryMax) == $((8 << 30)) ]]

echo "== A container's mount holds through a restart, and the sandbox allows a whole recording"
mkdir -p container/agent
mount --bind -o ro /run/ndtrace/agent container/agent
while echo "eager 1"; do sleep 0.2; done |
  NDTRACE_RUNTIME_DIR=/tmp/container RANK=0 CUDA_INJECTION64_PATH=/usr/lib/ndtrace/libagent.so \
    as_user /opt/fakes/fake_job >/dev/null &
await rank_is watching
as_user ndtrace-cli start
systemctl restart ndtraced
await rank_is recording
as_user ndtrace-cli stop -o capture
as_user ndtrace-cli report capture --full >verdict
grep -q eager_kernel verdict
compgen -G '/var/lib/ndtrace/*/part-*/*.digest'

echo "== It allows TLS, name look-ups and clock probes, with certificates placed as the docs say"
mkdir -p /etc/systemd/system/ndtraced.service.d
printf '[Service]\nWatchdogSec=20\n' >/etc/systemd/system/ndtraced.service.d/test.conf
systemctl daemon-reload
/usr/share/ndtrace/make-certificates.sh certificates node
install -D -m 640 -g ndtrace -t /etc/ndtrace/certificates certificates/node/*
echo "127.0.0.2 other" >>/etc/hosts
printf '%s\n' 'certificates = "/etc/ndtrace/certificates"' 'peer-listen = "127.0.0.1"' 'peers = "other"' \
  'peer-timeout = "30s"' >>/etc/ndtrace/ndtraced.conf
systemctl restart ndtraced
ndtraced --runtime-dir other --state-dir other-state --host-name other --certificates certificates/node \
  --peer-listen 127.0.0.2 --metrics-listen off &
await test -S other/control.sock
ndtrace-cli doctor | tee checks
grep -q 'probes from 1 other host are answered' checks

echo "== The watchdog is fed, and restarts a frozen daemon"
first=$(unit WatchdogTimestampMonotonic)
fed() { [[ $(unit WatchdogTimestampMonotonic) != "$first" ]]; }
await fed
[[ $(unit NRestarts) == 0 ]]
kill -STOP "$(unit MainPID)"
await restarted
journalctl -u ndtraced -o cat >journal
grep 'Watchdog timeout' journal
grep -m1 'listening in /run/ndtrace' journal
await rank_is stopped

echo "== Removing stops it"
dpkg --purge ndtrace
[[ $(unit ActiveState) == inactive && ! -e /var/lib/ndtrace ]]
echo "Every step passed"
