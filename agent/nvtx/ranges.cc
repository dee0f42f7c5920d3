#include "agent/nvtx/ranges.h"

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string_view>

#include "agent/core/journal.h"
#include "base/clock.h"
#include "base/limits.h"

namespace ndtrace::nvtx {
namespace {

// A domain's handle is its index here. Each has its own stack of ranges, and those that find no place share the last.
constexpr uintptr_t kDomains = 16;
// NCCL's ranges only repeat the ledger.
constexpr uintptr_t kNcclDomain = 1;

constinit std::atomic<size_t> domain_hashes[kDomains]{};
constinit std::atomic<uint64_t> started_ranges{0};
// Kept between recordings too, since push and pop return the depth.
constinit thread_local int depths[kDomains]{};

uintptr_t IndexOf(nvtxDomainHandle_t domain) { return reinterpret_cast<uintptr_t>(domain) % kDomains; }

bool Wanted(uintptr_t domain) { return journal.epoch.load(std::memory_order_relaxed) != 0 && domain != kNcclDomain; }

// `Char` is char or wchar_t; wide characters outside ASCII become '?'.
template <typename Char>
void NoteBegin(const Char* name, uint64_t key, bool stacked) {
  std::basic_string_view<Char> text;
  if (name != nullptr) text = name;
  if (text.size() > kMaxNameBytes) ++journal.shortened_names;
  text = text.substr(0, kMaxNameBytes);
  RangePiece piece{MonotonicNs(), key, ThisThread().id, 0, static_cast<uint16_t>(text.size()), true, stacked, {}};
  do {
    const auto part = text.substr(piece.offset, sizeof piece.text);
    std::ranges::transform(part, piece.text,
                           [](Char c) { return sizeof c > 1 && c > 0x7f ? '?' : static_cast<char>(c); });
    if (!journal.ranges.TryPush(piece)) return journal.ranges.CountDrop();
    piece.offset += part.size();
  } while (piece.offset < text.size());
}

void NoteBegin(const nvtxEventAttributes_t* attributes, uint64_t key, bool stacked) {
  const int type = attributes != nullptr ? attributes->messageType : NVTX_MESSAGE_UNKNOWN;
  if (type == NVTX_MESSAGE_TYPE_UNICODE) return NoteBegin(attributes->message.unicode, key, stacked);
  // A registered string's handle is the address of its copy.
  const bool has_text = type == NVTX_MESSAGE_TYPE_ASCII || type == NVTX_MESSAGE_TYPE_REGISTERED;
  NoteBegin(has_text ? attributes->message.ascii : nullptr, key, stacked);
}

void NoteEnd(uint64_t key, bool stacked) {
  journal.ranges.Push({MonotonicNs(), key, ThisThread().id, 0, 0, false, stacked, {}});
}

template <typename Name>
int DomainPush(nvtxDomainHandle_t domain, const Name* name) {
  const uintptr_t index = IndexOf(domain);
  const int depth = depths[index]++;
  if (Wanted(index)) NoteBegin(name, depth * kDomains + index, true);
  return depth;
}

int DomainPop(nvtxDomainHandle_t domain) {
  const uintptr_t index = IndexOf(domain);
  if (depths[index] == 0) return -1;
  const int depth = --depths[index];
  if (Wanted(index)) NoteEnd(depth * kDomains + index, true);
  return depth;
}

template <typename Name>
nvtxRangeId_t DomainStart(nvtxDomainHandle_t domain, const Name* name) {
  const uint64_t id = started_ranges.fetch_add(1, std::memory_order_relaxed) + 1;
  if (Wanted(IndexOf(domain))) NoteBegin(name, id, false);
  return id;
}

void DomainEnd(nvtxDomainHandle_t domain, nvtxRangeId_t id) {
  if (Wanted(IndexOf(domain))) NoteEnd(id, false);
}

// The same call in the default domain.
template <auto kFunction, typename... Arguments>
auto NoDomain(Arguments... arguments) {
  return kFunction(nullptr, arguments...);
}

template <typename Char>
nvtxDomainHandle_t CreateDomain(const Char* name) {
  if (name == nullptr) return nullptr;
  const std::basic_string_view<Char> text(name);
  uintptr_t index = kNcclDomain;
  if (!std::ranges::equal(text, std::string_view("NCCL"))) {
    const size_t hash = std::hash<std::basic_string_view<Char>>()(text) | 1;
    for (++index; index < kDomains - 1; ++index) {
      size_t found = 0;
      if (domain_hashes[index].compare_exchange_strong(found, hash) || found == hash) break;
    }
  }
  if (index == kNcclDomain) journal.nccl.in_use = true;
  return reinterpret_cast<nvtxDomainHandle_t>(index);
}

// NVTX has no way to unregister a string, so the copy stays.
template <typename Char>
nvtxStringHandle_t RegisterString(nvtxDomainHandle_t /*domain*/, const Char* name) {
  if (name == nullptr) return nullptr;
  const auto text = std::basic_string_view<Char>(name).substr(0, kMaxNameBytes + 1);
  auto* copy = static_cast<char*>(std::calloc(text.size() + 1, 1));
  if (copy == nullptr) return nullptr;
  std::ranges::transform(text, copy, [](Char c) { return sizeof c > 1 && c > 0x7f ? '?' : static_cast<char>(c); });
  return reinterpret_cast<nvtxStringHandle_t>(copy);
}

}  // namespace

bool Attach(const void* (*get_export_table)(unsigned id)) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(get_export_table(NVTX_ETID_CALLBACKS));
  if (callbacks == nullptr || callbacks->struct_size < sizeof *callbacks) return false;
  const auto set = [&](NvtxCallbackModule module, unsigned id, auto* function) {
    NvtxFunctionTable table = nullptr;
    unsigned size = 0;
    if (callbacks->GetModuleFunctionTable(module, &table, &size) == 0 || id >= size || table[id] == nullptr) return;
    *table[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  };
  using Attributes = nvtxEventAttributes_t;
  set(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangePushA, &NoDomain<DomainPush<char>, const char*>);
  set(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangePushW, &NoDomain<DomainPush<wchar_t>, const wchar_t*>);
  set(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangePushEx, &NoDomain<DomainPush<Attributes>, const Attributes*>);
  set(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangePop, &NoDomain<DomainPop>);
  set(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangeStartA, &NoDomain<DomainStart<char>, const char*>);
  set(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangeStartW, &NoDomain<DomainStart<wchar_t>, const wchar_t*>);
  set(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangeStartEx, &NoDomain<DomainStart<Attributes>, const Attributes*>);
  set(NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_RangeEnd, &NoDomain<DomainEnd, nvtxRangeId_t>);
  set(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainRangePushEx, &DomainPush<Attributes>);
  set(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainRangePop, &DomainPop);
  set(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainRangeStartEx, &DomainStart<Attributes>);
  set(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainRangeEnd, &DomainEnd);
  set(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainCreateA, &CreateDomain<char>);
  set(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainCreateW, &CreateDomain<wchar_t>);
  set(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainRegisterStringA, &RegisterString<char>);
  set(NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_DomainRegisterStringW, &RegisterString<wchar_t>);
  return true;
}

}  // namespace ndtrace::nvtx
