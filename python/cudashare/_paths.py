"""Where a build finds the library and its headers."""

import os

#: For CMAKE_PREFIX_PATH, so that find_package(cudashare) finds this installation.
cmake_prefix_path: str = os.path.join(os.path.dirname(os.path.abspath(__file__)), "share", "cmake")
