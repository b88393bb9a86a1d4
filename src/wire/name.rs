//! Names, and the text that users pass for a name or a token.

use std::borrow::Cow;
use std::fmt;

use sha2::{Digest, Sha256};

use super::token::REMEDY;
use super::{PREFIX, Token};
use crate::Result;

const MAX_LENGTH: usize = 200;

/// Reads UTF-8, or UTF-16 with a byte-order mark, as Windows PowerShell saves it.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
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
        decode_text(bytes).and_then(|text| Self::check(trim(&text))).map_err(|why| {
            error!(
                InvalidArgument,
                "this is not a valid name: {why}. A name is 1 to {MAX_LENGTH} bytes of printable \
                 text with no \"*\", such as \"camera/left\"."
            )
        })
    }

    fn check(text: &str) -> Result<Self, String> {
        let unprintable = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
        if text.is_empty() {
            Err("it is empty".into())
        } else if text.len() > MAX_LENGTH {
            Err(format!("it is {} bytes long", text.len()))
        } else if let Some(c) = text.chars().find(|&c| unprintable(c) || c == '*') {
            Err(format!("{text:?} contains {c:?}"))
        } else if text.starts_with(PREFIX) {
            Err(format!("{text:?} starts like a token"))
        } else if let Some(how) = Token::mangling(text) {
            Err(format!("it is a token that {how}"))
        } else {
            Ok(Self(text.into()))
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name of its file. A hash, since a name may hold `/` and `..`, and escaping could
    /// overflow a file name.
    pub fn file(&self, kind: &str) -> String {
        let hash = Sha256::digest(&self.0);
        format!("{kind}-{:032x}", u128::from_be_bytes(std::array::from_fn(|i| hash[i])))
    }
}

/// Quoted and escaped, so that it is safe in a terminal.
impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?}", self.0)
    }
}

/// A name in which each `*` stands for any text, slashes included.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern(Name);

impl Pattern {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Ok(text) = decode_text(bytes) else { return Name::parse(bytes).map(Self) };
        let text = trim(&text);
        match Name::check(&text.replace('*', "_")) {
            Ok(_) => Ok(Self(Name(text.into()))),
            Err(why) => bail!(
                InvalidArgument,
                "this is not a valid name or pattern: {why}. Give 1 to {MAX_LENGTH} bytes of \
                 printable text, such as \"camera/left\" or \"camera/*\"."
            ),
        }
    }

    /// The one name that it matches, if it has no `*`.
    pub fn exact(&self) -> Option<&Name> {
        Some(&self.0).filter(|name| !name.0.contains('*'))
    }

    pub fn matches(&self, name: &Name) -> bool {
        let Some((start, others)) = self.0.0.split_once('*') else { return self.0 == *name };
        let (middle, end) = others.rsplit_once('*').unwrap_or(("", others));
        let between = name.0.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
        between.is_some_and(|rest| {
            middle
                .split('*')
                .try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))
                .is_some()
        })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// What `open` takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenOrName {
    Token(Token),
    Name(Name),
}

impl TokenOrName {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::parse_intact(bytes).map_err(|error| {
            match decode_text(bytes).ok().and_then(|text| Token::mangling(trim(&text))) {
                Some(how) => error!(BadToken, "this token {how}. {REMEDY}"),
                None => error,
            }
        })
    }

    fn parse_intact(bytes: &[u8]) -> Result<Self> {
        let name = match decode_text(bytes).as_deref().map(trim) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;
    use crate::wire::{EntryId, PeerId};

    #[test]
    fn a_star_stands_for_any_text_and_its_neighbours_do_not_overlap() {
        let matches = |pattern: &str, name: &str| {
            Pattern::parse(pattern.as_bytes())
                .unwrap()
                .matches(&Name::parse(name.as_bytes()).unwrap())
        };
        assert!(matches("cam/*", "cam/a/b") && matches("a*b*c", "abc") && matches("a", "a"));
        assert!(!matches("ab*ba", "aba") && !matches("a*b*b", "ab") && !matches("a", "ab"));
    }

    fn token() -> String {
        let entry = EntryId { owner: PeerId([251; 16]), index: 3, generation: 9 };
        Token { entry, directory: 5 }.text()
    }

    fn assert_refused(text: &str, cause: &str) {
        let error = TokenOrName::parse(text.as_bytes()).expect_err(text);
        assert!(
            error.kind == Kind::BadToken && error.to_string().contains(cause),
            "{text}: {error}"
        );
        assert!(Name::parse(text.as_bytes()).is_err() && Pattern::parse(text.as_bytes()).is_err());
    }

    #[test]
    fn a_token_that_is_wrapped_anywhere_says_so() {
        let token = token();
        for (start, end) in (1..token.len()).map(|at| token.split_at(at)) {
            for gap in ["\n", "\r\n  ", " ", "\\n", " \\\n", "\n> ", "=\n", "\u{200b}"] {
                assert_refused(&format!("{start}{gap}{end}"), "line break");
                assert_refused(
                    &format!("'{start}{gap}{end}'"),
                    "quotes around it, and a line break",
                );
            }
        }
    }

    #[test]
    fn a_token_that_is_quoted_or_encoded_says_so_even_if_it_is_cut_off() {
        let token = token();
        for token in [&token, &token[..30]] {
            for (left, right) in [("'", "'"), ("\"", "\","), ("b'", "'"), ("“", "”"), ("`", "`")]
            {
                assert_refused(&format!("{left}{token}{right}"), "quotes");
            }
            for colon in ["%3A", "%3a", "%253A"] {
                assert_refused(&token.replace(':', colon), "URL-encoded");
                assert_refused(&format!("%22{}%22", token.replace(':', colon)), "URL-encoded");
            }
            assert_refused(&token.to_uppercase(), "capitals");
        }
        assert_refused(&format!("{token}\""), "quotes");
        assert_refused(
            &format!("{{\"about\": \"{PREFIX}\", \"token\": \"{token}\"}}"),
            "around it",
        );
    }

    #[test]
    fn a_name_that_only_resembles_a_token_is_valid() {
        let token = token();
        let names = ["'camera'", "a b:c", "100%", "%é%4", "a%3Ab", "cudashare", "cudashare%3Aleft"];
        let others = ["'cudashare:left'", "Cudashare:1:left", "jobs/cudashare:1:0123456789abcdef"];
        for name in names.into_iter().chain(others).chain([&*token.replace(':', "_"), &token[12..]])
        {
            let parsed = TokenOrName::parse(name.as_bytes()).unwrap();
            assert_eq!(parsed, TokenOrName::Name(Name(name.into())));
        }
    }

    #[test]
    fn a_name_has_one_file_however_it_was_saved() {
        let file = |bytes: &[u8]| Name::parse(bytes).unwrap().file("value");
        for saved in [&b"\xef\xbb\xbf../a\r\n"[..], b"\xff\xfe.\0.\0/\0a\0"] {
            assert_eq!(file(saved), file(b"../a"));
        }
        assert!(!file(b"../a").contains(['/', '.']));
    }
}
