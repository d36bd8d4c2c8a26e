#!/usr/bin/env bash
# Sets up Debian 12 to build x86_64-pc-windows-msvc and to run the result under Wine, without
# Microsoft's SDK. Run it as root; running it again only adds what is missing.
#
#     eval "$(bash xtask/windows-toolchain.sh)"
#     cargo test --target x86_64-pc-windows-msvc
#
# It prints the environment, and also leaves it in env.sh. An argument names the folder to work in,
# whose path may have no spaces. A global RUSTFLAGS would override the flags set here.
set -euo pipefail
exec 3>&1 1>&2

home=$(realpath -m "${1:-${XDG_CACHE_HOME:-$HOME/.cache}/ripprof-windows}")
target=x86_64-pc-windows-msvc
mingw_cc=x86_64-w64-mingw32-gcc
mingw_lib=/usr/x86_64-w64-mingw32/lib
export MAMBA_ROOT_PREFIX=$home/mamba
mkdir -p "$home"

# Runs a step that fills a folder, unless it has got to its end before.
once() {
    local folder=$1
    [ -e "$folder/.complete" ] && return
    rm -rf "$folder"
    "$2" "$folder"
    touch "$folder/.complete"
}

install_packages() {
    local absent=()
    # Without the preloaders, a process fails to start whenever Linux puts its heap where Windows has a fixed page.
    for package in wine wine64 wine32:i386 wine64-preloader wine32-preloader:i386 \
        gcc-mingw-w64-x86-64-win32 gcc-mingw-w64-i686-win32 clang-19 lld-19 llvm-19; do
        dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null | grep -qx installed || absent+=("$package")
    done
    ((${#absent[@]})) || return 0
    dpkg --add-architecture i386
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qq -y \
        --no-install-recommends "${absent[@]}"
}

# The standard library from conda-forge, for where rustup cannot download.
fetch_sysroot() {
    micromamba create -q -y --no-deps -p "$1" -c conda-forge "rust-std-$target=$version"
}

# MinGW's import libraries and C runtime, under the names that the MSVC target links.
make_libraries() {
    mkdir -p "$1"
    for name in advapi32 bcrypt crypt32 cfgmgr32 credui dbghelp gdi32 kernel32 msimg32 ncrypt ntdll ole32 \
        opengl32 secur32 shell32 synchronization user32 userenv winspool ws2_32; do
        ln -s "$mingw_lib/lib$name.a" "$1/$name.lib"
    done
    $mingw_cc -c -x assembler -o "$1/msvc.o" - <<'ASSEMBLY'
    .globl __chkstk, _fltused, "??_7type_info@@6B@"
    .text
__chkstk:
    jmp ___chkstk_ms
    .data
    .balign 8
"??_7type_info@@6B@":
    .quad 0
_fltused:
    .long 0
ASSEMBLY
    llvm-ar-19 qcL "$1/msvcrt.lib" "$1/msvc.o" "$mingw_lib"/{crt2.o,dllcrt2.o} \
        "$mingw_lib"/lib{mingw32,mingwex,ucrtbase}.a "$($mingw_cc -print-libgcc-file-name)"
}

# Rust's standard library imports ProcessPrng, which Wine 8 lacks.
make_prefix() {
    wineboot --init </dev/null 3>&-
    wineserver --wait
    local library=$1/drive_c/windows/system32/bcryptprimitives.dll
    [ -e "$library" ] || $mingw_cc -shared -O2 -x c -o "$library" - <<'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) { return RtlGenRandom(bytes, count); }
C
}

# CPython as MSVC builds it, for the tests. The installer rewrites paths inside the PDBs and so
# breaks them; the package's own copies are put back.
fetch_python() {
    micromamba create -q -y -p "$1" --platform win-64 -c conda-forge python=3.12
    cp --remove-destination "$MAMBA_ROOT_PREFIX"/pkgs/**/python-3.12*/python*.pdb "$1"
}

shopt -s globstar
install_packages
version=$(rustc --version | cut -d' ' -f2)
flags=()
if ! timeout 120 rustup target add "$target" 2>/dev/null; then
    once "$home/sysroot-$version" fetch_sysroot
    flags+=(--sysroot "$home/sysroot-$version")
fi
once "$home/lib" make_libraries
# MinGW's objects bring DWARF along, and llvm-symbolizer would then overlook the PDB.
flags+=("-Lnative=$home/lib" -Clink-arg={-lldmingw,-alternatename:__image_base__=__ImageBase,-debug:full\,nodwarf})

cat >"$home/env.sh" <<ENVIRONMENT
export WINEPREFIX='$home/wine' WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml='
export CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_LINKER=rust-lld
export CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUNNER=wine
export CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS='${flags[*]}'
export CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTDOCFLAGS='${flags[*]}'
export CC_x86_64_pc_windows_msvc=$mingw_cc AR_x86_64_pc_windows_msvc=llvm-lib-19
export RIPPROF_WINDOWS_PYTHON='$home/python'
ENVIRONMENT
# shellcheck source=/dev/null
. "$home/env.sh"
once "$WINEPREFIX" make_prefix
once "$home/python" fetch_python
cat "$home/env.sh" >&3
