//! Element types, known by name, since torch's numbers for them differ between its releases.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// DLPack's `DLDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DlType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// Our name, bytes per element, libtorch's name, and DLPack's type code.
type Row = (&'static str, u8, &'static str, Option<u8>);

const FLOAT4_CODE: u8 = 17;

#[rustfmt::skip]
static KNOWN: [Row; 43] = [
    ("float32", 4, "Float", Some(2)), ("uint8", 1, "Byte", Some(1)),
    ("float16", 2, "Half", Some(2)), ("bfloat16", 2, "BFloat16", Some(4)),
    ("int64", 8, "Long", Some(0)), ("int32", 4, "Int", Some(0)),
    ("int16", 2, "Short", Some(0)), ("int8", 1, "Char", Some(0)),
    ("float64", 8, "Double", Some(2)), ("bool", 1, "Bool", Some(6)),
    ("uint16", 2, "UInt16", Some(1)), ("uint32", 4, "UInt32", Some(1)),
    ("uint64", 8, "UInt64", Some(1)),
    ("complex32", 4, "ComplexHalf", Some(5)), ("complex64", 8, "ComplexFloat", Some(5)),
    ("complex128", 16, "ComplexDouble", Some(5)), ("bcomplex32", 4, "BComplex32", None),
    ("float8_e4m3fn", 1, "Float8_e4m3fn", Some(10)),
    ("float8_e4m3fnuz", 1, "Float8_e4m3fnuz", Some(11)),
    ("float8_e5m2", 1, "Float8_e5m2", Some(12)),
    ("float8_e5m2fnuz", 1, "Float8_e5m2fnuz", Some(13)),
    ("float8_e8m0fnu", 1, "Float8_e8m0fnu", Some(14)),
    ("float8_e5m3fnu", 1, "Float8_e5m3fnu", None),
    ("float4_e2m1fn_x2", 1, "Float4_e2m1fn_x2", Some(FLOAT4_CODE)),
    ("bits1x8", 1, "Bits1x8", None), ("bits2x4", 1, "Bits2x4", None),
    ("bits4x2", 1, "Bits4x2", None), ("bits8", 1, "Bits8", None), ("bits16", 2, "Bits16", None),
    ("uint1", 1, "UInt1", None), ("uint2", 1, "UInt2", None), ("uint3", 1, "UInt3", None),
    ("uint4", 1, "UInt4", None), ("uint5", 1, "UInt5", None), ("uint6", 1, "UInt6", None),
    ("uint7", 1, "UInt7", None),
    ("int1", 1, "Int1", None), ("int2", 1, "Int2", None), ("int3", 1, "Int3", None),
    ("int4", 1, "Int4", None), ("int5", 1, "Int5", None), ("int6", 1, "Int6", None),
    ("int7", 1, "Int7", None),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dtype {
    Known(&'static Row),
    /// One that a later release added, with its size. No framework here can open it.
    Later(Box<(String, u8)>),
}

impl Dtype {
    pub const BYTE: Self = Self::Known(&KNOWN[1]);

    fn find(wanted: impl Fn(&'static Row) -> bool) -> Option<Self> {
        KNOWN.iter().find(|row| wanted(row)).map(Self::Known)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::find(|row| row.0 == name)
    }

    pub fn from_libtorch(name: &str) -> Option<Self> {
        Self::find(|row| row.2 == name)
    }

    pub fn from_dlpack(dtype: DlType) -> Option<Self> {
        Self::find(|row| Self::Known(row).dlpack() == Some(dtype))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Known(row) => row.0,
            Self::Later(later) => &later.0,
        }
    }

    /// Bytes per element.
    pub fn size(&self) -> usize {
        match self {
            Self::Known(row) => row.1.into(),
            Self::Later(later) => later.1.into(),
        }
    }

    pub fn dlpack(&self) -> Option<DlType> {
        match *self {
            Self::Known(&(_, _, _, Some(FLOAT4_CODE))) => {
                Some(DlType { code: FLOAT4_CODE, bits: 4, lanes: 2 })
            }
            Self::Known(&(_, size, _, Some(code))) => {
                Some(DlType { code, bits: size * 8, lanes: 1 })
            }
            _ => None,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.name().escape_debug())
    }
}

impl Serialize for Dtype {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        (self.name(), self.size() as u8).serialize(out)
    }
}

impl<'de> Deserialize<'de> for Dtype {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (name, size) = <(&str, u8)>::deserialize(input)?;
        match Self::from_name(name) {
            Some(known) if known.size() == usize::from(size) => Ok(known),
            None if size > 0 && name.len() <= 64 => Ok(Self::Later(Box::new((name.into(), size)))),
            _ => Err(serde::de::Error::custom("a dtype with the wrong size")),
        }
    }
}
