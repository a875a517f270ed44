# shellcheck shell=bash
# Creates conda-forge environments on demand, outside the checkout. Sourced by ./run.

cache=${TORCHD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/torchd}
micromamba_url=${TORCHD_MICROMAMBA_URL:-https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-linux-64}

die() {
  echo "run: $*" >&2
  exit 1
}

# Runs a command, and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || {
    echo "$output" >&2
    return 1
  }
}

# Holds a lock until the calling subshell ends.
lock() {
  exec 9>"$1"
  if command -v flock >/dev/null; then flock 9; fi
}

download() { # url file
  if command -v curl >/dev/null; then
    curl -fsL --connect-timeout 20 -o "$2" "$1"
  else
    wget -q --timeout 20 --tries 2 -O "$2" "$1"
  fi 2>/dev/null
}

fetch_micromamba() { # file
  local part=$1.$$ want have
  if download "$micromamba_url" "$part" && download "$micromamba_url.sha256" "$part.sha256"; then
    want=$(head -c 64 "$part.sha256")
    have=$(sha256sum <"$part")
    if [[ $have == "$want "* ]]; then
      chmod +x "$part" && mv "$part" "$1"
    fi
  fi
  rm -f "$part" "$part.sha256"
  [[ -x $1 ]]
}

# Prints the path of micromamba, mamba or conda.
package_manager() {
  local name own=$cache/bin/micromamba
  for name in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" "$own"; do
    if type -P "$name"; then return; fi
  done
  mkdir -p "$cache/bin"
  fetch_micromamba "$own" ||
    die "could not download $micromamba_url intact; install micromamba, mamba or conda and run this again"
  echo "$own"
}

# Prints the folder of the environment that a file describes, creating it the first time. The folder
# is named after the file's content, so an edit gives a new one and checkouts can share them.
environment() { # name file
  local digest prefix
  digest=$(sha256sum <"$2")
  prefix=$cache/envs/$1-${digest:0:12}
  if [[ ! -e $prefix/.complete ]]; then
    [[ $(uname -sm) == 'Linux x86_64' ]] || die "torchd builds on Linux x86-64 only; this is $(uname -sm)"
    mkdir -p "$cache/envs" || exit
    (
      lock "$prefix.lock"
      [[ ! -e $prefix/.complete ]] || exit 0
      manager=$(package_manager) || exit
      echo "run: setting up the $1 environment in $prefix" >&2
      rm -rf "$prefix"
      # A copy, because pip's requirements are written beside the file.
      cp "$2" "$prefix.yml"
      CONDA_CHANNEL_PRIORITY=strict CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
        quietly "$manager" env create --prefix "$prefix" --file "$prefix.yml" </dev/null ||
        die "$manager could not create the environment of $2"
      touch "$prefix/.complete"
    ) || exit
  fi
  echo "$prefix"
}

# Prints the folder of a virtual environment that has everything in another environment, but for
# PyTorch, which is pip's. Creates it the first time.
with_pip_pytorch() { # environment release
  local prefix=$1-torch-$2 packages program
  (
    lock "$prefix.lock"
    [[ ! -e $prefix/.complete ]] || exit 0
    echo "run: setting up PyTorch $2 for the tests in $prefix" >&2
    # Forced, because conda's CPU build may be of the same release.
    { "$1/bin/python" -m venv --clear --system-site-packages "$prefix" &&
      quietly "$prefix/bin/python" -m pip install --force-reinstall --no-deps "torch==$2" &&
      quietly "$prefix/bin/python" -m pip install "torch==$2" torchvision; } ||
      die "pip could not install PyTorch $2"
    # PyTorch would otherwise load the system's C++ library, which may be too old for conda's modules.
    packages=("$prefix"/lib/python3.*/site-packages)
    echo "import ctypes; ctypes.CDLL('$1/lib/libstdc++.so.6')" >"${packages[0]}/libstdcxx.pth"
    for program in "$1"/bin/*; do
      [[ -e $prefix/bin/${program##*/} ]] || ln -s "$program" "$prefix/bin"
    done
    touch "$prefix/.complete"
  ) || exit
  echo "$prefix"
}
