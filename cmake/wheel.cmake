# The wheel's layout. The module and the command share one copy of the library, and of each library
# that it needs beside the compiler's own, in the package's folder `libs`.
set(libraries onnxgrad/libs)

# They also use the library's internal headers, so all of its symbols are exported.
set_target_properties(onnxgrad PROPERTIES OUTPUT_NAME onnxgrad_engine CXX_VISIBILITY_PRESET default)
target_compile_options(onnxgrad PRIVATE -fno-semantic-interposition)
target_link_options(onnxgrad PRIVATE LINKER:-Bsymbolic-functions)

# Installs `target` in `destination`. Further arguments lead from there to the libraries.
function(onnxgrad_bundle target destination)
  list(TRANSFORM ARGN PREPEND "$ORIGIN/")
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${ARGN}")
  # Unlike a RUNPATH, an RPATH also serves the libraries that those need in turn.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags LINKER:--strip-all)
  install(TARGETS ${target} DESTINATION ${destination} COMPONENT onnxgrad)
endfunction()

# Installers put the package in one of these places, as seen from the command.
set(newest ${Python_VERSION_MINOR})
if(SKBUILD_SABI_COMPONENT)
  set(newest 24)  # Such a wheel is installed for later versions of Python too.
endif()
foreach(minor RANGE ${Python_VERSION_MINOR} ${newest})
  list(APPEND places lib/python3.${minor}/site-packages lib64/python3.${minor}/site-packages
                     lib/python3.${minor}/dist-packages lib/python3.${minor}t/site-packages)
endforeach()
list(APPEND places .)
list(TRANSFORM places REPLACE "(.+)" "../\\1/${libraries}")
onnxgrad_bundle(onnxgrad_cli ${SKBUILD_SCRIPTS_DIR} ${places})
onnxgrad_bundle(_core onnxgrad libs)
onnxgrad_bundle(onnxgrad ${libraries} .)

install(CODE "set(binary $<TARGET_FILE:onnxgrad>)\nset(libraries ${libraries})" COMPONENT onnxgrad)
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${binary} RESOLVED_DEPENDENCIES_VAR needed
       PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
  cmake_path(ABSOLUTE_PATH libraries BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
  foreach(library ${needed})
    cmake_path(GET library FILENAME name)
    file(COPY_FILE ${library} ${libraries}/${name})
  endforeach()
]] COMPONENT onnxgrad)

# The licences of what is linked statically: nanobind, and the files in ONNXGRAD_LICENSES.
set(licenses DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT onnxgrad)
file(GLOB found ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
install(FILES ${found} ${licenses} RENAME nanobind.txt)
if(ONNXGRAD_LICENSES)
  install(DIRECTORY ${ONNXGRAD_LICENSES}/ ${licenses})
endif()
