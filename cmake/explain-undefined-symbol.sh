#!/bin/sh
# The linker runs this for each error, as `undefined-symbol NAME` or `missing-lib NAME`.
[ "$1" = undefined-symbol ] || exit 0
for library in libc.so.6 libm.so.6; do
  if nm --dynamic --defined-only --just-symbols "$(c++ -print-file-name=$library)" | cut -d@ -f1 | grep -qxF -e "$2"; then
    echo "$2 is newer than glibc 2.28, which ndtrace must run on. Use something older, or define it in" \
      "base/glibc/newer_symbols.cc." >&2
  fi
done
