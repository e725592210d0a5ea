/* The release number. The Makefile and setup.py read it from here. */
#pragma once

#define KVRING_VERSION "0.2.0"

#ifdef KVRING_CUDA
#define KVRING_BUILD_NOTE " (with CUDA)"
#else
#define KVRING_BUILD_NOTE " (host memory only: built without cuda.h)"
#endif
