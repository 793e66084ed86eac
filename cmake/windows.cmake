# The toolchain for cross-compiling to Windows x64, with Debian's mingw-w64.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
set(CMAKE_RC_COMPILER x86_64-w64-mingw32-windres)

set(CMAKE_FIND_ROOT_PATH /usr/x86_64-w64-mingw32 ${CMAKE_PREFIX_PATH})
foreach(kind LIBRARY INCLUDE PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()

# GCC spills AVX registers with aligned moves, to a stack that it aligns to only 16 bytes on Windows.
# So the assembler makes those moves unaligned ones. GCC also trusts its own copy of an inline function
# to spare some registers, where the linker may pick another copy.
set(CMAKE_C_FLAGS_INIT "-Wa,-muse-unaligned-vector-move -fno-ipa-ra -DZIP_STATIC -DUTF8PROC_STATIC")
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} -Wa,-mbig-obj")
# The results need only Windows' own DLLs. A program gets as much stack as on Linux.
set(CMAKE_SHARED_LINKER_FLAGS_INIT "-s -static")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-s -static -Wl,--stack,8388608")
