#pragma once

#include <backreel/tensor.h>

#include <memory>
#include <unordered_map>

#include "core/tensor/storage_observer.h"

namespace backreel::detail {

// The memory that a captured function allocates, and the views of earlier memory that it reads or writes.
class Footprint {
 public:
  using Views = std::unordered_map<const Storage*, Tensors>;

  // While it lives, it adds what its thread does.
  class Observer : public StorageObserver {
   public:
    explicit Observer(Footprint& footprint) : footprint_(footprint) {}

    void made(const std::shared_ptr<Storage>& storage) final { footprint_.made_[storage.get()] = storage; }
    void used(const Tensor& tensor) final { footprint_.add(footprint_.used_, tensor); }
    void written(const Tensor& tensor) override { footprint_.add(footprint_.written_, tensor); }

   protected:
    ~Observer() = default;

   private:
    Footprint& footprint_;
  };

  bool has_made(const Tensor& tensor) const;
  const Views& used() const { return used_; }
  const Views& written() const { return written_; }
  // Whether it touches earlier memory that may overlap this tensor.
  bool uses(const Tensor& tensor) const;
  bool writes(const Tensor& tensor) const;

  // Throws unless each tensor that it made is gone, or is held by these handles alone.
  void check_nothing_escaped(const Tensors& handles) const;

 private:
  void add(Views& views, const Tensor& tensor) const;

  std::unordered_map<const Storage*, std::weak_ptr<Storage>> made_;
  Views used_, written_;
};

}  // namespace backreel::detail
