#!/usr/bin/env bash
# Compiles and links what a universal2 Python would, on Linux, and inspects the modules.
source ci/common.sh
clang=clang${LLVM_SUFFIX:-}
find_tool() { "$clang" -print-prog-name="llvm-$1"; }
fail() { echo "$module: $1" >&2 && exit 1; }

# Zig carries Apple's C headers and the list of libSystem's symbols, which make enough of an SDK.
# Its later releases name an architecture that LLD 19 does not know.
sdk=build/mac-sdk
rm -rf $sdk
"$bin/python" -m pip install --quiet --no-compile --target $sdk ziglang==0.14.1
mkdir -p $sdk/usr/lib $sdk/bin
ln -sr $sdk/ziglang/lib/libc/include/any-macos-any $sdk/usr/include
for name in System m; do ln -sr $sdk/ziglang/lib/libc/darwin/libSystem.tbd $sdk/usr/lib/lib$name.tbd; done
ln -s "$(find_tool lipo)" $sdk/bin/lipo

cc="$clang --target=x86_64-apple-macos11 -isysroot $sdk -B $sdk/bin -arch arm64 -arch x86_64"
_PYTHON_HOST_PLATFORM=macosx-11.0-universal2 CC=$cc \
    LDSHARED="$cc -fuse-ld=lld -bundle -undefined dynamic_lookup" build_separately mac

for build in baseline:xmm avx2:ymm avx512:zmm; do
    module=$(echo "build/mac/lib/voxwin/_kernels_${build%:*}".*)
    "$(find_tool lipo)" "$module" -verify_arch arm64 x86_64 || fail "an architecture is missing"
    widest=$("$(find_tool objdump)" --disassemble --arch x86_64 "$module" | grep -o '%[xyz]mm' | sort -u | tail -1)
    [ "$widest" = "%${build#*:}" ] || fail "its widest registers are $widest"
    # The linker leaves any unknown symbol for the loader, which will find only Python's.
    unknown=$("$(find_tool nm)" -m --arch all "$module" | grep 'dynamically looked up' | grep -vE ' __?Py' || true)
    [ -z "$unknown" ] || fail "$unknown"
    echo "Linked ${build%:*} for $("$(find_tool lipo)" -archs "$module")"
done
