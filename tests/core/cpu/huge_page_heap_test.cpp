// The heap that packs blocks of middling size into huge pages.
#include "core/cpu/huge_page_heap.h"

#include <sys/mman.h>

#include <cstring>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::cpu::HugePageHeap;
using detail::cpu::kHugePage;

bool is_resident(void* page) {
  unsigned char state = 0;
  REQUIRE(mincore(page, 1, &state) == 0);
  return (state & 1U) != 0;
}

CPU_TEST("huge page heap: blocks never overlap, and keep their contents while others come and go") {
  struct Block {
    char* data = nullptr;
    size_t bytes = 0;
    char mark = 0;
  };
  constexpr size_t kStride = 65536;
  HugePageHeap heap;
  std::array<Block, 40> blocks;
  const auto draw_below = [](int64_t limit) { return randint(0, limit, {}).item<int64_t>(); };
  int damaged = 0;
  for (int turn = 0; turn < 300; ++turn) {
    auto& [data, bytes, mark] = blocks[draw_below(std::ssize(blocks))];
    for (size_t i = 0; i < bytes; i += kStride) damaged += data[i] == mark && data[bytes - 1] == mark ? 0 : 1;
    CHECK(heap.give_back(data) == (bytes > 0));
    bytes = 1 + draw_below(2 * kHugePage);
    data = static_cast<char*>(heap.take(bytes));
    mark = static_cast<char>(1 + (turn % 127));
    for (size_t i = 0; i < bytes; i += kStride) data[i] = data[bytes - 1] = mark;
    for (const Block& other : blocks) {
      damaged += &other.data != &data && other.data < data + bytes && data < other.data + other.bytes ? 1 : 0;
    }
  }
  CHECK(damaged == 0);
  for (const Block& block : blocks) heap.give_back(block.data);
}

CPU_TEST("huge page heap: freed neighbours join, and memory and empty regions go back to the system") {
  constexpr size_t kQuarter = kHugePage / 4;
  HugePageHeap heap;
  std::array<char*, 5> blocks{};
  for (char*& block : blocks) std::memset(block = static_cast<char*>(heap.take(kQuarter)), 1, kQuarter);
  CHECK(blocks[4] == blocks[0] + kHugePage);
  for (const int i : {0, 2, 1}) heap.give_back(blocks[i]);
  CHECK(heap.take(3 * kQuarter) == blocks[0]);
  heap.give_back(blocks[0]);
  CHECK(!is_resident(blocks[0]));
  CHECK(blocks[3][0] == 1);
  heap.give_back(blocks[3]);
  CHECK(blocks[4][0] == 1);
  heap.give_back(blocks[4]);
  CHECK(msync(blocks[0], kHugePage, MS_ASYNC) == -1);  // It is unmapped.
}

}  // namespace
}  // namespace backreel::testing
