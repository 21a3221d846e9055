#pragma once

#include <malloc.h>

#include <cstddef>
#include <fstream>
#include <string>

// The process's memory as Linux counts it, with the program, and with all that the allocators hold.
namespace bench {

// Lowers the peak to what is resident now, without what malloc has kept from earlier cases.
inline void reset_peak_resident_bytes() {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;
}

inline std::size_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  std::size_t kib = 0;
  status >> kib;
  return kib << 10U;
}

}  // namespace bench
