# Installs `target` in `destination`, and in `libraries` a copy of each library that it needs beside
# the compiler's own. `relative` leads from the one folder to the other.
function(onnxgrad_bundle target destination libraries relative)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/${relative}")
  # Unlike a RUNPATH, an RPATH also serves the libraries that those need in turn.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags LINKER:--strip-all)
  install(TARGETS ${target} DESTINATION ${destination} COMPONENT onnxgrad)
  install(CODE "set(binary $<TARGET_FILE:${target}>)\nset(libraries ${libraries})" COMPONENT onnxgrad)
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES MODULES ${binary} RESOLVED_DEPENDENCIES_VAR needed
         PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
    cmake_path(ABSOLUTE_PATH libraries BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
    file(MAKE_DIRECTORY ${libraries})
    foreach(library ${needed})
      cmake_path(GET library FILENAME name)
      file(COPY_FILE ${library} ${libraries}/${name})
    endforeach()
  ]] COMPONENT onnxgrad)
endfunction()
