# shellcheck shell=bash disable=SC2034,SC2154
# How ./dev gets system packages and Python environments.

# Debian's and Ubuntu's names. Of "a|b", the first that the distribution has is taken.
build_packages=(
  g++ cmake ninja-build pkg-config ccache
  "libboost1.81-dev|libboost-dev" libcli11-dev libexpected-dev libfmt-dev libhwy-dev
  libfabric-dev libopenblas-dev libutf8proc-dev
  libpcre2-dev libspdlog-dev libssl-dev libtomlplusplus-dev libucx-dev libxxhash-dev
  nlohmann-json3-dev prometheus-cpp-dev
)
test_packages=(iproute2 libgtest-dev libgmock-dev libbenchmark-dev python3-dev python3-venv)
clang_tidy_packages="clang-tidy-22|clang-tidy-19"
current_libfabric=2.6
current_ucx=1.22  # conda-forge's, which has verbs.

say() { printf 'dev: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }

# Prints the first of "a|b" that is installed, or fails.
first_installed() {
  local package
  for package in ${1//|/ }; do
    if installed "$package"; then echo "$package"; return; fi
  done
  return 1
}

# Without dpkg, a package counts as installed if its program or main header is there.
installed() {
  if command -v dpkg-query >/dev/null; then
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$1" 2>/dev/null) == installed ]] || return 1
    # Debian 12's default Boost is too old.
    [[ $1 != libboost-dev ]] || dpkg --compare-versions "$(dpkg-query -W -f='${Version}' "$1")" ge 1.81
    return
  fi
  local -A headers=(
    [libboost-dev]=boost/asio/ts/net.hpp [libcli11-dev]=CLI/CLI.hpp [libfmt-dev]=fmt/core.h
    [libexpected-dev]=tl/expected.hpp [libhwy-dev]=hwy/highway.h [libspdlog-dev]=spdlog/spdlog.h
    [libtomlplusplus-dev]=toml++/toml.h [libucx-dev]=ucp/api/ucp.h [libgtest-dev]=gtest/gtest.h
    [nlohmann-json3-dev]=nlohmann/json.hpp [libgmock-dev]=gmock/gmock.h
    [libbenchmark-dev]=benchmark/benchmark.h [libpcre2-dev]=pcre2posix.h [libxxhash-dev]=xxhash.h
    [libfabric-dev]=rdma/fabric.h [libopenblas-dev]=cblas.h [libutf8proc-dev]=utf8proc.h
    [libssl-dev]=openssl/hmac.h [prometheus-cpp-dev]=prometheus/registry.h
  )
  case $1 in
    g++) command -v "${CXX:-c++}" ;;
    ninja-build) command -v ninja ;;
    ccache | iproute2) true ;;  # One only saves time, and a test that lacks the other says so.
    python3-*) python3 -c 'import venv, ensurepip' ;;
    *-dev) "${CXX:-c++}" -std=c++20 -E -x c++ - <<<"#include <${headers[$1]:-}>" ;;
    *) command -v "$1" ;;
  esac >/dev/null 2>&1
}

# Runs a command while no other ./dev installs anything.
locked() {
  mkdir -p "$cache"
  (flock 9; "$@") 9>"$cache/lock"
}

need_packages() { locked install_packages "$@"; }

install_packages() {
  local choices package missing=() chosen=() sudo=()
  for choices in "$@"; do
    first_installed "$choices" >/dev/null || missing+=("$choices")
  done
  ((${#missing[@]})) || return 0

  command -v apt-get >/dev/null ||
    die "install your system's equivalents of these Debian packages, then run this again: ${missing[*]##*|}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "install these as root, then run this again: ${missing[*]}"
    sudo=(sudo)
  fi
  say "installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq >&2 || say "some package lists could not be updated"
  for choices in "${missing[@]}"; do
    for package in ${choices//|/ }; do
      if apt-get install --simulate "$package" >/dev/null 2>&1; then break; fi
    done
    chosen+=("$package")
  done
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${chosen[@]}" >/dev/null ||
    die "could not install ${chosen[*]}; kvlane needs Debian 12 or later, or Ubuntu 24.04 or later"
}

# An environment is whole and current if it holds a copy of its requirements.
is_current() { cmp -s "$2" "$1/requirements.txt" && "$1/bin/python" -c '' 2>/dev/null; }

# need_venv FOLDER REQUIREMENTS
need_venv() { locked make_venv "$@"; }

make_venv() {
  is_current "$1" "$2" && return
  say "making the Python environment $1"
  python3 -m venv --clear "$1"
  "$1/bin/python" -m pip install --quiet --upgrade 'pip>=23.1' >&2
  "$1/bin/python" -m pip install --quiet -r "$2" >&2
  cp "$2" "$1/requirements.txt"
}

# need_wheels FOLDER REQUIREMENTS. Only those wheels, without what they depend on.
need_wheels() {
  cmp -s "$2" "$1/requirements.txt" && return
  say "downloading wheels to $1"
  rm -rf "$1"
  "$venv/bin/python" -m pip download --quiet --no-deps --only-binary :all: -d "$1" -r "$2" >&2
  cp "$2" "$1/requirements.txt"
}

# need_conda_package FOLDER PACKAGE. Fails only if there is no micromamba.
need_conda_package() {
  [[ -f $1/whole ]] && return
  command -v micromamba >/dev/null || return 1
  rm -rf "$1"
  micromamba create --yes --quiet --prefix "$1" --override-channels -c conda-forge "$2" >&2 ||
    die "could not install $2"
  touch "$1/whole"
}

# need_torch_environment FOLDER REQUIREMENTS CONDA_PACKAGES...
# PyTorch from conda-forge where micromamba is at hand, since that has a small build for the CPU.
need_torch_environment() {
  local requirements=$2
  if ! is_current "$1" "$requirements" && command -v micromamba >/dev/null; then
    say "making the Python environment $1"
    rm -rf "$1"
    micromamba create --yes --quiet --prefix "$1" --override-channels -c conda-forge \
      python=3.11 pip "${@:3}" >&2
    "$1/bin/python" -m pip install --quiet -r "$requirements" >&2
    cp "$requirements" "$1/requirements.txt"
  fi
  need_venv "$1" "$requirements"
}

# need_bare_root FOLDER. What Debian 12's container image holds.
need_bare_root() {
  [[ -d $1 ]] && return
  say "making a minimal Debian in $1"
  rm -rf "$1.partial"
  mkdir -p "$1.partial"
  mmdebstrap --quiet --variant=minbase bookworm - | tar -x --exclude='./dev/*' -C "$1.partial"
  mv "$1.partial" "$1"
}

# need_overlay FOLDER BASE. An environment that sees BASE's packages, and whose own come first.
need_overlay() {
  local where='import sysconfig; print(sysconfig.get_path("purelib"))'
  "$1/bin/python" -c '' 2>/dev/null || "$2/bin/python" -m venv --clear --without-pip "$1"
  "$2/bin/python" -c "$where" >"$("$1/bin/python" -c "$where")/base.pth"
}

# The machine's own if it has one. Without any, the tests of the CUDA path would be left out.
need_cuda_toolkit() {
  [[ ${KVLANE_CUDA:-} == OFF || -v CUDAToolkit_ROOT || -x /usr/local/cuda/bin/nvcc ]] && return
  command -v nvcc >/dev/null && return
  need_venv "$cache/cuda" tools/requirements-cuda.txt
  CUDAToolkit_ROOT=$(echo "$cache"/cuda/lib/python*/site-packages/nvidia/cu13)
  export CUDAToolkit_ROOT
  ln -sf libcudart.so.13 "$CUDAToolkit_ROOT/lib/libcudart.so"  # CMake looks for it.
}
