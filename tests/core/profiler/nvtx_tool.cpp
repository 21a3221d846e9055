// An NVTX injection library, as Nsight's are. It logs "NAME{" for each push and "}" for each pop.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <string>

extern "C" std::string* nvtx_log() {
  static std::string log;
  return &log;
}

namespace {

int push(const char* name) { return nvtx_log()->append(name).push_back('{'), 0; }
int pop() { return nvtx_log()->push_back('}'), 0; }

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NVTX looks for this name.
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size) == 0) return 0;
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
