// The C++ interface of release 0.1.0. This compiles for as long as that release's programs do.
#include <cudashare.hpp>
#include <type_traits>

namespace cudashare::pinned {

// Takes the overload of exactly that type.
template <typename Type>
constexpr bool is(Type) {
  return true;
}

template <typename T, typename... Arguments>
constexpr bool kMadeFrom = std::is_constructible_v<T, Arguments...>;
template <typename T, typename From>
constexpr bool kConverts = std::is_convertible_v<From, T>;
template <typename T>
constexpr bool kMoves = std::is_nothrow_move_constructible_v<T> && std::is_move_assignable_v<T>;
template <typename T>
constexpr bool kCopies = std::is_copy_constructible_v<T> && std::is_copy_assignable_v<T>;

// These need no libtorch.
static_assert(kConverts<const std::runtime_error*, Error*> && kCopies<Error>);
static_assert(kMadeFrom<Error, const char*> && kMadeFrom<Error, const std::string&>);
static_assert(is<cudashare_status Error::*>(&Error::status));
static_assert(is<void (*)(int)>(&throw_if_failed));
static_assert(is<void (*)()>(&load_ops));

#ifdef WITH_LIBTORCH

using Text = const std::string&;
using Texts = const std::vector<std::string>&;
using Shape = c10::IntArrayRef;
using Dtype = c10::ScalarType;
using AnyDevice = std::optional<c10::Device>;
using Tensors = std::map<std::string, at::Tensor>;

static_assert(std::is_same_v<decltype(kForever), const double> && kForever == CUDASHARE_FOREVER);

static_assert(std::is_same_v<Value::Dict, std::vector<std::pair<std::string, Value>>>);
static_assert(kMadeFrom<Value> && kCopies<Value> && kMoves<Value>);
static_assert(kConverts<Value, const at::Tensor&> && kConverts<Value, const Tensors&>);
static_assert(kConverts<Value, Text> && kConverts<Value, const char*>);
static_assert(kConverts<Value, bool> && kConverts<Value, int> && kConverts<Value, int64_t>);
static_assert(kConverts<Value, size_t> && kConverts<Value, float> && kConverts<Value, double>);
static_assert(is<Value (*)(Text)>(&Value::bytes));
static_assert(is<Value (*)(const std::vector<Value>&)>(&Value::list));
static_assert(is<Value (*)(const std::vector<Value>&)>(&Value::tuple));
static_assert(is<Value (*)(const Value::Dict&)>(&Value::dict));
static_assert(is<Value (*)(decltype(&cudashare_make_int), int64_t)>(&Value::make));
static_assert(is<Value (*)(const cudashare_value*)>(&Value::clone));
static_assert(is<const cudashare_value* (Value::*)() const>(&Value::raw));
static_assert(is<cudashare_kind (Value::*)() const>(&Value::kind));
static_assert(is<at::Tensor (Value::*)() const>(&Value::tensor));
static_assert(is<Tensors (Value::*)() const>(&Value::tensors));
static_assert(is<int64_t (Value::*)() const>(&Value::as_int));
static_assert(is<double (Value::*)() const>(&Value::as_float));
static_assert(is<std::string (Value::*)() const>(&Value::as_string));
static_assert(is<size_t (Value::*)() const>(&Value::size));
static_assert(is<Value (Value::*)(size_t) const>(&Value::at));
static_assert(is<Value (Value::*)(Text) const>(&Value::at));
static_assert(is<Value (Value::*)(size_t) const>(&Value::key));

static_assert(kConverts<cudashare_share_options*, ShareOptions*>);
static_assert(kMadeFrom<ShareOptions> && kCopies<ShareOptions>);
static_assert(is<std::string (*)(const Value&, const ShareOptions&)>(&share));
static_assert(is<Value (*)(Text, double)>(&open));
static_assert(is<void (*)(Text)>(&revoke));
static_assert(is<bool (*)(const std::optional<std::string>&, double)>(&wait_opened));
static_assert(is<bool (*)(Text, double)>(&wait_released));
static_assert(is<void (*)(const Value&, double)>(&wait));
static_assert(is<uint64_t (*)(Text, const Value&, const ShareOptions&)>(&publish));
static_assert(is<uint64_t (*)(Text, uint64_t, double)>(&wait_published));
static_assert(is<void (*)(Text)>(&unpublish));
static_assert(is<at::Tensor (*)(Shape, Dtype, c10::Device)>(&empty));
static_assert(is<at::Tensor (*)(void*, Shape, Dtype, bool)>(&from_pointer));
static_assert(is<void (*)(const Value&, void*)>(&record_stream));
static_assert(is<uint64_t (*)(Text)>(&stat));

static_assert(std::is_aggregate_v<SendOptions> && kCopies<SendOptions>);
static_assert(is<Value SendOptions::*>(&SendOptions::meta));
static_assert(is<int64_t SendOptions::*>(&SendOptions::timestamp_ns));
static_assert(is<double SendOptions::*>(&SendOptions::timeout));
static_assert(offsetof(SendOptions, meta) < offsetof(SendOptions, timestamp_ns));
static_assert(offsetof(SendOptions, timestamp_ns) < offsetof(SendOptions, timeout));
static_assert(is<cudashare_send_options (SendOptions::*)() const>(&SendOptions::raw));

static_assert(kMadeFrom<Loan, cudashare_loan*> && kMoves<Loan>);
static_assert(is<at::Tensor (Loan::*)() const>(&Loan::tensor));
static_assert(is<uint64_t (Loan::*)(const SendOptions&)>(&Loan::send));

static_assert(kMoves<Writer>);
static_assert(is<uint64_t (Writer::*)(const Value&, const SendOptions&)>(&Writer::send));
static_assert(is<Loan (Writer::*)(Shape, Dtype, AnyDevice, double)>(&Writer::loan));
static_assert(is<size_t (Writer::*)(size_t, double)>(&Writer::wait_for_readers));
static_assert(is<void (Writer::*)()>(&Writer::close));

static_assert(kMadeFrom<Frame, cudashare_frame*> && kMoves<Frame>);
static_assert(is<at::Tensor (Frame::*)() const>(&Frame::tensor));
static_assert(is<Value (Frame::*)() const>(&Frame::data));
static_assert(is<Value (Frame::*)() const>(&Frame::meta));
static_assert(is<std::string (Frame::*)() const>(&Frame::source));
static_assert(is<uint64_t (Frame::*)() const>(&Frame::seq));
static_assert(is<int64_t (Frame::*)() const>(&Frame::timestamp_ns));
static_assert(is<uint64_t (Frame::*)() const>(&Frame::dropped));
static_assert(is<uint64_t (Frame::*)() const>(&Frame::epoch));
static_assert(is<void (Frame::*)(double) const>(&Frame::wait));

static_assert(kConverts<cudashare_reader_options*, ReaderOptions*>);
static_assert(kMadeFrom<ReaderOptions> && kCopies<ReaderOptions>);
static_assert(kMoves<Reader>);
static_assert(is<Frame (Reader::*)(double)>(&Reader::recv));
static_assert(is<std::optional<Frame> (Reader::*)(double)>(&Reader::next));
static_assert(is<std::vector<Frame> (Reader::*)(double, double)>(&Reader::gather));
static_assert(is<int (Reader::*)()>(&Reader::fileno));
static_assert(is<void (Reader::*)()>(&Reader::close));

static_assert(kMadeFrom<Block, cudashare_block*> && kMoves<Block>);
static_assert(is<void* (Block::*)() const>(&Block::stream));
static_assert(is<void (Block::*)()>(&Block::leave));

static_assert(kMoves<SharedStream>);
static_assert(is<Block (SharedStream::*)(double)>(&SharedStream::enter));
static_assert(is<void (SharedStream::*)(double)>(&SharedStream::synchronize));

// A constructor has no address. Braces refuse a parameter that has become narrower.
void constructors(Text name, Texts names, int64_t depth, AnyDevice any, c10::Device device,
                  const ReaderOptions& options) {
  Writer{name};
  Writer{name, depth};
  Writer{name, depth, any};
  Reader one(name), two(name, options), three(names), four(names, options);
  Reader five = {"a", "b"}, six({"a", "b"}, options);
  SharedStream seven = {name, device};
}

void default_arguments(Text name, const Value& x, Shape shape, Dtype dtype, Writer& writer,
                       Loan& loan, Reader& reader, const Frame& frame, SharedStream& stream) {
  share(x);
  open(name);
  wait_opened();
  wait_released(name);
  wait(x);
  publish(name, x);
  wait_published(name);
  from_pointer(nullptr, shape, dtype);
  writer.send(x);
  writer.loan(shape, dtype);
  writer.wait_for_readers();
  loan.send();
  reader.recv();
  reader.next();
  reader.gather();
  frame.wait();
  stream.enter().leave();
  stream.synchronize();
}

#endif

}  // namespace cudashare::pinned
