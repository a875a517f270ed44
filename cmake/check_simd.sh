#!/bin/sh
# usage: check_simd.sh NM OBJECT...
# Fails if an object of core/kernels/simd defines a function that other code could link to by mistake.
set -e
nm=$1
shift
symbols=$("$nm" --demangle --defined-only "$@")
if echo "$symbols" | grep ' [TW] ' | grep -v 'torchd::simd::avx'; then
  echo "these functions were not inlined; see core/kernels/simd/kernels.h" >&2
  exit 1
fi
