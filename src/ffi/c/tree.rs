//! Making scalars and trees, and taking them apart.

use std::ffi::{c_char, c_int};

use super::arguments::{Out, array, free, give, give_new, required, text};
use crate::os::room;
use crate::status::guard;
use crate::wire::MAX_DEPTH;
use crate::{Result, Value};

const BIG_INT: c_int = 4;
const STR: c_int = 6;
const BYTES: c_int = 7;
const LIST: c_int = 8;
const TUPLE: c_int = 9;
const DICT: c_int = 10;

#[unsafe(no_mangle)]
extern "C" fn cudashare_kind_of(value: Option<&Value>) -> c_int {
    match value {
        None | Some(Value::None) => 0,
        Some(Value::Tensor(_)) => 1,
        Some(Value::Bool(_)) => 2,
        Some(Value::Int(_)) => 3,
        Some(Value::BigInt(_)) => BIG_INT,
        Some(Value::Float(_)) => 5,
        Some(Value::Str(_)) => STR,
        Some(Value::Bytes(_)) => BYTES,
        Some(Value::List(_)) => LIST,
        Some(Value::Tuple(_)) => TUPLE,
        Some(Value::Dict(_)) => DICT,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_make_none(result: Out<Box<Value>>) -> c_int {
    give_new(result, || Ok(Value::None))
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_make_bool(flag: bool, result: Out<Box<Value>>) -> c_int {
    give_new(result, || Ok(flag.into()))
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_make_int(number: i64, result: Out<Box<Value>>) -> c_int {
    give_new(result, || Ok(number.into()))
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_make_float(number: f64, result: Out<Box<Value>>) -> c_int {
    give_new(result, || Ok(number.into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_make_bytes(
    kind: c_int,
    data: *const u8,
    size: usize,
    result: Out<Box<Value>>,
) -> c_int {
    give_new(result, || {
        // SAFETY: the header's contract.
        let bytes = room::copy(unsafe { array("data", data, size) }?)?;
        match kind {
            BIG_INT => Ok(Value::BigInt(bytes)),
            BYTES => Ok(Value::Bytes(bytes)),
            STR => String::from_utf8(bytes).map(Value::Str).map_err(|_| {
                error!(InvalidArgument, "a str must be UTF-8 text. Make this CUDASHARE_BYTES.")
            }),
            _ => bail!(InvalidArgument, "kind {kind} is not CUDASHARE_STR, _BYTES or _BIG_INT"),
        }
    })
}

/// Levels of containers.
fn depth(value: &Value) -> usize {
    match value {
        Value::List(items) | Value::Tuple(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Dict(all) => 1 + all.iter().map(|(k, v)| depth(k).max(depth(v))).max().unwrap_or(0),
        _ => 0,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_make_tree(
    kind: c_int,
    keys: *const Option<&Value>,
    items: *const Option<&Value>,
    count: usize,
    result: Out<Box<Value>>,
) -> c_int {
    let cloned = |name, values| -> Result<Vec<Value>> {
        // SAFETY: the header's contract.
        let values: &[Option<&Value>] = unsafe { array(name, values, count) }?;
        room::ensure(values.iter().flatten().map(|value| value.room()).sum())?;
        let mut clones = room::list(count)?;
        for &value in values {
            clones.push(required(name, value)?.clone());
        }
        Ok(clones)
    };
    give_new(result, || {
        let items = cloned("items", items)?;
        let tree = match kind {
            LIST => Value::List(items),
            TUPLE => Value::Tuple(items),
            DICT => {
                let (keys, mut pairs) = (cloned("keys", keys)?, room::list(count)?);
                pairs.extend(keys.into_iter().zip(items));
                Value::Dict(pairs)
            }
            _ => bail!(InvalidArgument, "kind {kind} is not CUDASHARE_LIST, _TUPLE or _DICT"),
        };
        // No such tree could be shared, and a much deeper one would overflow the stack.
        if depth(&tree) > MAX_DEPTH {
            bail!(InvalidArgument, "this tree is more than {MAX_DEPTH} levels deep. Flatten it.");
        }
        Ok(tree)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_clone(value: Option<&Value>, result: Out<Box<Value>>) -> c_int {
    give_new(result, || required("value", value)?.try_clone())
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_free(value: Option<Box<Value>>) {
    free(value);
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_as_int(value: Option<&Value>, result: Out<i64>) -> c_int {
    give(result, || match required("value", value)? {
        Value::Bool(flag) => Ok((*flag).into()),
        other => other.as_int().ok_or_else(|| other.is_not("an int")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_as_float(value: Option<&Value>, result: Out<f64>) -> c_int {
    give(result, || {
        let value = required("value", value)?;
        value.as_float().ok_or_else(|| value.is_not("a float"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_as_bytes(
    value: Option<&Value>,
    data: Out<*const u8>,
    size: Out<usize>,
) -> c_int {
    guard(|| {
        let (data, size) = (required("data", data)?, required("size", size)?);
        let bytes = match required("value", value)? {
            Value::Str(text) => text.as_bytes(),
            Value::Bytes(bytes) | Value::BigInt(bytes) => bytes,
            other => return Err(other.is_not("a str or bytes")),
        };
        data.write(bytes.as_ptr());
        size.write(bytes.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_count(value: Option<&Value>) -> usize {
    match value {
        Some(Value::List(items) | Value::Tuple(items)) => items.len(),
        Some(Value::Dict(entries)) => entries.len(),
        _ => 0,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_item<'a>(
    value: Option<&'a Value>,
    index: usize,
    key: Out<Option<&'a Value>>,
    result: Out<&'a Value>,
) -> c_int {
    give(result, || {
        let found = match required("value", value)? {
            Value::List(items) | Value::Tuple(items) => items.get(index).map(|item| (None, item)),
            Value::Dict(entries) => entries.get(index).map(|(key, item)| (Some(key), item)),
            other => return Err(other.is_not("a list, tuple or dict")),
        };
        let Some((its_key, item)) = found else {
            bail!(InvalidArgument, "there is no item {index} among {}", cudashare_count(value));
        };
        key.map(|place| place.write(its_key));
        Ok(item)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_get<'a>(
    value: Option<&'a Value>,
    key: *const c_char,
    result: Out<&'a Value>,
) -> c_int {
    // SAFETY: the header's contract.
    give(result, || match (required("value", value)?, unsafe { text("key", key) }?) {
        (dict @ Value::Dict(_), key) => {
            dict.get(key).ok_or_else(|| error!(NotFound, "this dict has no key {key:?}"))
        }
        (other, _) => Err(other.is_not("a dict")),
    })
}
