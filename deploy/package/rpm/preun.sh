#!/bin/sh
# The argument is 0 on a removal, and 1 on an upgrade.
if [ "$1" = 0 ] && command -v systemctl >/dev/null; then
  [ ! -d /run/systemd/system ] || systemctl stop ndtraced.service || true
  systemctl --quiet disable ndtraced.service || true
fi
