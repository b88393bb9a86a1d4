//! A published value's `meta` as JSON.

use serde_json::Value;

use crate::frontend::rebuild;
use crate::wire::{EncodedMeta, Node};

/// What JSON lacks becomes text: bytes and huge integers in hex, infinities, NaN, and other keys.
pub fn to_json(meta: &EncodedMeta) -> Option<Value> {
    let hex = |bytes: &mut dyn Iterator<Item = &u8>| {
        bytes.map(|byte| format!("{byte:02x}")).collect::<String>()
    };
    let convert = |node, items: Vec<Value>| {
        Ok::<_, ()>(match node {
            Node::None | Node::Tensor => Value::Null,
            Node::Bool(flag) => flag.into(),
            Node::Int(number) => number.into(),
            Node::BigInt(bytes) => format!("0x{}", hex(&mut bytes.iter().rev())).into(),
            Node::Float(number) if number.is_finite() => number.into(),
            Node::Float(number) => number.to_string().into(),
            Node::Str(text) => String::from(text).into(),
            Node::Bytes(bytes) => hex(&mut bytes.iter()).into(),
            Node::List(_) | Node::Tuple(_) => items.into(),
            Node::Dict(_) => {
                let text = |key: &Value| key.as_str().map_or_else(|| key.to_string(), Into::into);
                items.as_chunks().0.iter().map(|[key, value]| (text(key), value.clone())).collect()
            }
        })
    };
    rebuild(meta.decode().ok()??, |_| Err(()), convert).ok()
}
