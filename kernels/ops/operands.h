// An operation's operands, by name and role, and the tasks that compute a piece of it.
//
// Each operation has a file in definitions/ with three functions: SubjectOf, OperandsOf and
// TasksOf.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/ops/task.h"
#include "quantd/format/operation.h"

namespace quantd::ops {

enum class Role : uint8_t {
  // Each piece of the operation has its own stretch of it.
  kStreamed,
  // Each piece needs all of it.
  kWhole,
  // It lies among resident weights, and outlasts the operation.
  kResident,
  // It goes by in batches of `unit_bytes`, each of which some turns take in. See turns.h.
  kAccumulated,
};

struct Operand {
  Part part;
  Role role = Role::kWhole;
  // Whether its bytes must pass ops::CheckContent before a kernel reads them.
  bool checked = false;
};

// Streamed, if the part grows with the units.
inline Operand ByUnit(Part part) {
  const Role role = part.unit_bytes > 0 ? Role::kStreamed : Role::kWhole;
  return {std::move(part), role};
}

struct Operands {
  // In the order of the wire, which is fixed for each released operation.
  std::vector<Operand> inputs = {};
  std::vector<Operand> outputs = {};
  int64_t units = 0;
  // Whether all the units must be in one piece, whatever the roles say.
  bool whole = false;
  // Of the operation's subject.
  Layout layout = {};
  // How many of that layout's units make one of the operation's.
  int64_t grain = 1;
  // The input in which kernels count the position of a bad value, and what kNotFinite means there.
  std::string_view watched = {};
  std::string_view not_finite = "is NaN or infinite";
  // Rows that are multiplied by the subject.
  int64_t rows = 0;

  Signature signature() const;
};

// The part of that name, which must be there.
const Part& PartNamed(const std::vector<Part>& parts, std::string_view name);

// The tensor from which a stripe was cut, so that errors name positions that the caller knows.
struct Origin {
  Shape shape;
  int64_t first_element = 0;
};

// Units [first, first + count) of an operation.
struct Piece {
  int64_t first = 0;
  int64_t count = 0;
};

// Where a piece's operands lie on its device. It keeps no copy of the names.
class Bindings {
 public:
  // The latest address for a name counts.
  void Set(std::string_view name, void* address) {
    // One allocation, since a small matmul binds several times.
    addresses_.reserve(2 * format::kMaxParts);
    addresses_.emplace_back(name, address);
  }
  void Add(const Bindings& other) {
    for (const auto& [name, address] : other.addresses_) Set(name, address);
  }
  // Null for an operand that the operation lacks, or while tasks are only being sized.
  void* operator[](std::string_view name) const;

  // A quantized matrix whose parts are the operands of the same names. Kernels are chosen by which
  // parts are null, so while tasks are being sized, those that the layout has get a stand-in.
  format::Matrix MatrixOf(const QuantizedInfo& info, const Layout& layout, int64_t rows,
                          int64_t cols) const;

  // format::Tables of the subject's scheme, and what a PrepackTask made of the subject.
  const void* tables = nullptr;
  void* packed = nullptr;
  // What the operation's turns have left.
  void* workspace = nullptr;

 private:
  std::vector<std::pair<std::string_view, void*>> addresses_;
};

// Checks everything that can be known without the bytes. Throws FormatError.
Operands Describe(const Operation& operation);

// For the operand that is `checked`: its bytes from `offset` on. Throws FormatError.
void CheckContent(const Operation& operation, int64_t offset, std::span<const uint8_t> bytes);

// `nearest`, for an operation that chooses no codes.
const Method& MethodOf(const Operation& operation);

// `operands` are the operation's. Results that one task leaves for another go in `intermediates`.
std::vector<Task> Tasks(const Operation& operation, const Operands& operands, Piece piece,
                        const Bindings& at, format::ScratchArena& intermediates);

}  // namespace quantd::ops
