// The only code that links libtorch. It translates between tensors and plain structs, and decides
// nothing. This one source is built for each minor version and string ABI of torch.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "tables.h"

namespace cudashare {
namespace {

const Core* core;
thread_local std::string last_message;

// c10::optional in torch 2.1 and std::optional later, whichever this libtorch's operators take.
template <typename Some>
struct OptionalLike;
template <template <typename> class Wrapper, typename T>
struct OptionalLike<Wrapper<T>> {
  template <typename U>
  using Of = Wrapper<U>;
};
template <typename T>
using Optional = OptionalLike<decltype(c10::TensorOptions().device_opt())>::Of<T>;

// Calls from the core: no exception may pass.

template <typename Work>
int guard(Work work) noexcept {
  try {
    work();
    return 0;
  } catch (const c10::Error& error) {
    last_message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_message = error.what();
  }
  return 1;
}

at::Tensor adopt(void* tensor) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim(static_cast<c10::TensorImpl*>(tensor)));
}

const char* last_error() { return last_message.c_str(); }

const char* scalar_type_name(int32_t type) {
  const bool exists = type < static_cast<int32_t>(c10::ScalarType::Undefined);
  return exists ? c10::toString(static_cast<c10::ScalarType>(type)) : nullptr;
}

// What kind of tensor this is, if it is not strided memory of the CPU or a GPU.
std::string oddity(const c10::TensorImpl& tensor) {
  if (tensor.is_python_dispatch()) return "a tensor subclass with its own __torch_dispatch__";
  if (tensor.is_nested()) return "a nested tensor";
  if (tensor.is_quantized()) return "a quantized tensor";
  if (tensor.is_mkldnn()) return "an MKL-DNN tensor";
  if (&tensor == c10::UndefinedTensorImpl::singleton()) return "an undefined tensor";
  if (tensor.layout() != c10::kStrided) return "a sparse tensor";
  if (!tensor.is_cpu() && !tensor.is_cuda()) return "a tensor on device " + tensor.device().str();
  if (!tensor.has_storage()) return "a tensor with no storage";
  return {};
}

int describe(void* impl, Layout* layout, Bytes* bytes, void** storage) {
  return guard([&] {
    const auto& tensor = *static_cast<c10::TensorImpl*>(impl);
    if (const auto odd = oddity(tensor); !odd.empty()) throw std::invalid_argument(odd);
    const auto& held = tensor.unsafe_storage();
    // This also ends copy-on-write, which would otherwise move the memory at the next write.
    void* data = held.mutable_data();
    if (!data && tensor.numel() > 0) throw std::invalid_argument("a tensor with no storage");
    const bool ours = held.data_ptr().get_deleter() == core->release;
    *bytes = {data, data ? held.nbytes() : 0, tensor.is_cuda() ? tensor.device().index() : -1,
              ours ? held.data_ptr().get_context() : nullptr};
    *layout = {static_cast<int32_t>(c10::typeMetaToScalarType(tensor.dtype())),
               tensor.is_conj(),
               tensor.is_neg(),
               tensor.sizes().size(),
               tensor.sizes().data(),
               tensor.strides().data(),
               tensor.storage_offset()};
    *storage = new c10::Storage(held);
  });
}

int prepare_gpu(int32_t* ordinal) {
  return guard([&] {
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(*ordinal));
    *ordinal = at::empty({0}, c10::TensorOptions(device)).device().index();
  });
}

int make_storage(const Bytes* bytes, void** storage) {
  return guard([&] {
    const auto device = bytes->device < 0
                            ? c10::Device(c10::kCPU)
                            : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(bytes->device));
    const int64_t size = static_cast<int64_t>(bytes->size);
    // The deleter is a plain function, which `describe` can spot. Nothing may resize the storage.
    c10::DataPtr data(bytes->data, bytes->view, core->release, device);
    *storage =
        new c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(data), nullptr, false);
  });
}

int make_tensor(void* storage, const Layout* layout, void** result) {
  return guard([&] {
    c10::Storage held = *static_cast<c10::Storage*>(storage);
    const bool on_gpu = held.device_type() == c10::kCUDA;
    auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(
        std::move(held),
        c10::DispatchKeySet(on_gpu ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
        c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(layout->scalar_type)));
    auto* impl = tensor.unsafeGetTensorImpl();
    impl->set_sizes_and_strides(c10::IntArrayRef(layout->shape, layout->dimensions),
                                c10::IntArrayRef(layout->strides, layout->dimensions),
                                layout->offset);
    if (layout->conjugate) impl->_set_conj(true);
    if (layout->negative) impl->_set_neg(true);
    *result = tensor.unsafeReleaseTensorImpl();
  });
}

int to_python(void* impl, void* wrap, void** object) {
  return guard([&] {
    // It takes the tensor by value or by reference, and the Itanium ABI passes both by address.
    at::Tensor tensor = adopt(impl);
    *object = reinterpret_cast<void* (*)(at::TensorBase*)>(wrap)(&tensor);
  });
}

void drop_storage(void* storage) { delete static_cast<c10::Storage*>(storage); }

int empty_cache(void* allocator, void* method) {
  // Later versions take the id of a pool, in two registers, and zeros name every pool.
  using Method = void (*)(void*, uint64_t, uint64_t);
  return guard([&] { reinterpret_cast<Method>(method)(allocator, 0, 0); });
}

int warn(Text message) {
  return guard([&] { TORCH_WARN(std::string(message.data, message.size)); });
}

// The operators: calls into the core.

void check(int status) {
  if (status != 0) throw std::runtime_error(core->last_error());
}

template <typename Some>
auto pointer(const Some& some) {
  return some.has_value() ? &*some : nullptr;
}

Text text(const std::string& string) { return {string.data(), string.size()}; }

using Dict = c10::Dict<std::string, at::Tensor>;

// Borrows from a tensor or a dict.
class Listing {
 public:
  explicit Listing(const at::Tensor& x) : is_dict_(false), tensors_{x.unsafeGetTensorImpl()} {}

  explicit Listing(const Dict& dict) : is_dict_(true) {
    for (const auto& entry : c10::impl::toGenericDict(dict)) {
      keys_.push_back(text(entry.key().toStringRef()));
      tensors_.push_back(entry.value().toTensor().unsafeGetTensorImpl());
    }
  }

  operator Entries() const { return {is_dict_, tensors_.size(), keys_.data(), tensors_.data()}; }

 private:
  bool is_dict_;
  std::vector<Text> keys_;
  c10::SmallVector<void*, 1> tensors_;
};

int put(const Sink& sink, Text key, void* impl) {
  return guard([&] {
    auto tensor = adopt(impl);
    if (!sink.is_dict) return std::swap(*static_cast<at::Tensor*>(sink.result), tensor);
    static_cast<Dict*>(sink.result)->insert_or_assign(std::string(key.data, key.size), tensor);
  });
}

// Calls the core with a sink after the arguments, and returns what it was given.
template <typename Result = at::Tensor, typename Call, typename... Arguments>
Result take(Call call, const Arguments&... arguments) {
  Result result;
  check(call(arguments..., Sink{std::is_same_v<Result, Dict>, &result, put}));
  return result;
}

template <typename Value>
std::string share(Value x, Optional<int64_t> readers, Optional<double> ttl, Optional<bool> copy) {
  char token[kTokenCapacity];
  check(core->share(Listing(x), pointer(readers), pointer(ttl), pointer(copy), token));
  return token;
}

template <typename Result>
Result open_placed(const std::string& source, Optional<double> timeout, Optional<bool> copy,
                   Optional<c10::Device> device) {
  const auto name = device ? device->str() : std::string();
  const auto place = text(name);
  return take<Result>(core->open, text(source), pointer(timeout), pointer(copy),
                      device ? &place : nullptr);
}

template <typename Result>
Result open(const std::string& source, Optional<double> timeout) {
  return open_placed<Result>(source, timeout, {}, {});
}

bool is_copy(const at::Tensor& x) {
  bool result;
  check(core->is_copy(x.unsafeGetTensorImpl(), &result));
  return result;
}

void share_memory(const at::Tensor& x) { check(core->share_memory(x.unsafeGetTensorImpl())); }

int64_t publish(const std::string& name, const at::Tensor& x, Optional<bool> copy) {
  int64_t version;
  check(core->publish(text(name), Listing(x), pointer(copy), &version));
  return version;
}

void unpublish(const std::string& name) { check(core->unpublish(text(name))); }

Dense dense(c10::IntArrayRef size, c10::ScalarType dtype) {
  return {static_cast<int32_t>(dtype), size.size(), size.data()};
}

at::Tensor empty(c10::IntArrayRef size, c10::ScalarType dtype, c10::Device device) {
  return take(core->empty, dense(size, dtype), text(device.str()));
}

at::Tensor from_pointer(int64_t address, c10::IntArrayRef size, c10::ScalarType dtype, bool copy) {
  return take(core->from_pointer, static_cast<uintptr_t>(address), dense(size, dtype), copy);
}

at::Tensor open_ipc_handle(const at::Tensor& handle, int64_t offset, c10::IntArrayRef size,
                           c10::ScalarType dtype, int64_t device) {
  const auto bytes = handle.cpu().contiguous();
  const Text raw{static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()};
  return take(core->open_ipc_handle, raw, offset, dense(size, dtype), device);
}

void open_writer(const std::string& channel, int64_t depth) {
  check(core->open_writer(text(channel), depth));
}

void open_reader(const std::string& channel, const std::string& mode, bool reconnect) {
  check(core->open_reader(text(channel), text(mode), reconnect));
}

template <typename Seq, typename Value>
Seq send(const std::string& channel, Value x) {
  int64_t seq;
  check(core->send(text(channel), Listing(x), &seq));
  return static_cast<Seq>(seq);
}

template <typename Data>
std::tuple<Data, std::string, int64_t> next(Text channel, const double* timeout,
                                            const Dense* exactly) {
  char source[kTokenCapacity];
  int64_t seq;
  auto data = take<Data>(
      [&](const Sink& sink) { return core->recv(channel, timeout, exactly, sink, source, &seq); });
  return {std::move(data), source, seq};
}

at::Tensor recv(const std::string& channel, Optional<double> timeout) {
  return std::get<0>(next<at::Tensor>(text(channel), pointer(timeout), nullptr));
}

auto recv_dict(const std::string& channel, Optional<double> timeout) {
  return next<Dict>(text(channel), pointer(timeout), nullptr);
}

at::Tensor recv_copy(const std::string& channel, c10::IntArrayRef size, c10::ScalarType dtype,
                     c10::Device device) {
  // Allocated first, so that a failure here consumes no frame.
  auto copy = at::empty(size, c10::TensorOptions(device).dtype(dtype));
  const auto exactly = dense(size, dtype);
  return copy.copy_(std::get<0>(next<at::Tensor>(text(channel), nullptr, &exactly)));
}

void close(const std::string& channel) { check(core->close(text(channel))); }

// The first tag keeps torch.compile from running an operator while it traces, as it would where
// the arguments are constants. The second, where torch has it, keeps one out of CUDA graphs.
template <typename Tag>
auto tags(int) -> decltype(Tag::cudagraph_unsafe, std::vector<Tag>()) {
  return {Tag::nondeterministic_seeded, Tag::cudagraph_unsafe};
}
template <typename Tag>
std::vector<Tag> tags(...) {
  return {Tag::nondeterministic_seeded};
}

template <typename Function>
void define(torch::Library& library, const std::string& schema, Function* function) {
  const auto all_tags = tags<at::Tag>(0);
  // Under the default alias analysis, TorchScript drops, merges and pre-runs operators.
  library.def(torch::schema(schema.c_str(), c10::AliasAnalysisKind::CONSERVATIVE), all_tags);
  library.impl(schema.substr(0, schema.find('(')).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
}

void define_operators() {
  // Never destroyed, since that would take the operators away.
  auto& library =
      *new torch::Library(torch::Library::FRAGMENT, "cudashare", {}, __FILE__, __LINE__);
  define(library, "share(Tensor x, int? readers=1, float? ttl=300., bool? copy=None) -> str",
         share<const at::Tensor&>);
  define(library, "open(str source, float? timeout=10.) -> Tensor", open<at::Tensor>);
  define(library, "publish(str name, Tensor x, bool? copy=None) -> int", publish);
  define(library, "unpublish(str name) -> ()", unpublish);
  define(library, "empty(int[] size, ScalarType dtype, Device device) -> Tensor", empty);
  define(library, "from_pointer(int ptr, int[] size, ScalarType dtype, bool copy=False) -> Tensor",
         from_pointer);
  define(library,
         "open_ipc_handle(Tensor handle, int offset, int[] size, ScalarType dtype, int device=0) "
         "-> Tensor",
         open_ipc_handle);
  define(library, "open_writer(str channel, int depth=4) -> ()", open_writer);
  define(library, "open_reader(str channel, str mode=\"all\", bool reconnect=False) -> ()",
         open_reader);
  define(library, "send(str channel, Tensor x) -> ()", send<void, const at::Tensor&>);
  define(library, "recv(str channel, float? timeout=None) -> Tensor", recv);
  define(library, "close(str channel) -> ()", close);
  define(library,
         "share_dict(Dict(str, Tensor) x, int? readers=1, float? ttl=300., bool? copy=None) -> str",
         share<Dict>);
  define(library, "open_dict(str source, float? timeout=10.) -> Dict(str, Tensor)", open<Dict>);
  define(library, "send_dict(str channel, Dict(str, Tensor) x) -> int", send<int64_t, Dict>);
  define(library,
         "recv_dict(str channel, float? timeout=None) -> (Dict(str, Tensor) data, str source, "
         "int seq)",
         recv_dict);
  define(library, "recv_copy(str channel, int[] size, ScalarType dtype, Device device) -> Tensor",
         recv_copy);
  // A schema never changes, so further arguments come as overloads.
  const std::string placed =
      ".placed(str source, float? timeout=10., *, bool? copy=None, Device? device=None) -> ";
  define(library, "open" + placed + "Tensor", open_placed<at::Tensor>);
  define(library, "open_dict" + placed + "Dict(str, Tensor)", open_placed<Dict>);
  define(library, "is_copy(Tensor x) -> bool", is_copy);
  define(library, "share_memory_(Tensor x) -> ()", share_memory);
}

const Shim kShim = {last_error,  scalar_type_name, describe,     prepare_gpu, make_storage,
                    make_tensor, to_python,        drop_storage, empty_cache, warn};

}  // namespace
}  // namespace cudashare

const cudashare::Shim* cudashare_shim_start(const cudashare::Core* core) {
  if (core->version != cudashare::kTablesVersion) return nullptr;
  cudashare::core = core;
  return cudashare::guard(cudashare::define_operators) == 0 ? &cudashare::kShim : nullptr;
}
