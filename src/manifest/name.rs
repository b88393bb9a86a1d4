//! Published names, and the text that users pass for a name or a token.

use std::borrow::Cow;
use std::fmt;

use super::Token;
use super::token::PREFIX;
use crate::Result;

const LONGEST: usize = 200;

/// Reads UTF-8, or UTF-16 with a byte-order mark, as Windows PowerShell saves it.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().map(|&pair| unit(pair));
        char::decode_utf16(units).collect::<Result<String, _>>().ok().map(Cow::Owned)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => str::from_utf8(bytes).ok().map(Cow::Borrowed),
    };
    text.ok_or_else(|| "it is not UTF-8 text".into())
}

/// Drops what editors, shells and clipboards put around a line.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

impl Name {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        decode(bytes).and_then(|text| Self::check(trim(&text))).map_err(|why| {
            error!(
                InvalidArgument,
                "this is not a valid name: {why}. A name is 1 to {LONGEST} bytes of printable \
                 text with no \"*\", such as \"camera/left\"."
            )
        })
    }

    fn check(text: &str) -> Result<Self, String> {
        let unprintable = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
        if text.is_empty() {
            Err("it is empty".into())
        } else if text.len() > LONGEST {
            Err(format!("it is {} bytes long", text.len()))
        } else if let Some(c) = text.chars().find(|&c| unprintable(c) || c == '*') {
            Err(format!("{text:?} contains {c:?}"))
        } else if text.starts_with(PREFIX) {
            Err(format!("{text:?} starts like a token"))
        } else if Token::lies_within(text) {
            Err("it is a token with quotes or other text around it".into())
        } else {
            Ok(Self(text.into()))
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Quoted and escaped, so that it is safe in a terminal.
impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?}", self.0)
    }
}

/// What `open` takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Token(Token),
    Name(Name),
}

impl Source {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let name = match decode(bytes).as_deref().map(trim) {
            Ok(text) if text.starts_with(PREFIX) => return Token::parse(text).map(Self::Token),
            Ok(text) => Name::check(text),
            Err(why) => Err(why.clone()),
        };
        name.map(Self::Name).map_err(|why| {
            error!(
                BadToken,
                "this is neither a token nor a name: {why}. Pass the string that share() \
                 returned, which starts with {PREFIX:?}, or a name given to publish()."
            )
        })
    }

    /// Reads what must be a token.
    pub fn token(bytes: &[u8]) -> Result<Token> {
        match Self::parse(bytes)? {
            Self::Token(token) => Ok(token),
            Self::Name(name) => Token::parse(name.as_str()),
        }
    }
}
