# find_package(cudashare) gives the target cudashare::cudashare. In an installed package, this file
# lies in share/cmake/cudashare. It leaves libtorch, and so the string ABI, to the program.
get_filename_component(_cudashare_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET cudashare::cudashare)
  add_library(cudashare::cudashare SHARED IMPORTED)
  set_target_properties(cudashare::cudashare PROPERTIES
    IMPORTED_LOCATION "${_cudashare_root}/libcudashare.so"
    IMPORTED_SONAME libcudashare.so
    INTERFACE_INCLUDE_DIRECTORIES "${_cudashare_root}/include")
endif()

unset(_cudashare_root)
