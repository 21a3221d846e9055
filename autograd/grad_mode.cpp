#include "autograd/grad_mode.h"

#include <utility>

namespace backreel {
namespace {

thread_local bool grad_enabled = true;

}  // namespace

bool is_grad_enabled() { return grad_enabled; }

NoGrad::NoGrad() : was_enabled_(std::exchange(grad_enabled, false)) {}
NoGrad::~NoGrad() { grad_enabled = was_enabled_; }

detail::Override<bool> detail::enable_grad() { return {grad_enabled, true}; }

}  // namespace backreel
