package embed

import (
	"cmp"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// tokenizer is BERT's WordPiece.
type tokenizer struct {
	vocab               map[string]int
	size, unknown       int
	lower, stripAccents bool
}

const maxWordRunes = 100

func loadTokenizer(path string) (*tokenizer, error) {
	var file struct {
		Normalizer struct {
			Type         string
			Lowercase    bool
			StripAccents *bool `json:"strip_accents"`
		}
		Model struct {
			Type    string
			Unknown string `json:"unk_token"`
			Vocab   map[string]int
		}
	}
	if err := readJSON(path, &file); err != nil {
		return nil, err
	}
	n := file.Normalizer
	if cmp.Or(file.Model.Type, "WordPiece") != "WordPiece" || n.Type != "BertNormalizer" {
		return nil, fmt.Errorf("the tokenizer is %q with %q; only BERT's WordPiece runs here", file.Model.Type, n.Type)
	}
	t := &tokenizer{vocab: file.Model.Vocab, size: len(file.Model.Vocab), lower: n.Lowercase, stripAccents: *cmp.Or(n.StripAccents, &n.Lowercase)}
	for token, id := range t.vocab {
		if id < 0 || id >= t.size {
			return nil, fmt.Errorf("the token %q has the id %d, outside the vocabulary", token, id)
		}
	}
	var ok bool
	if t.unknown, ok = t.vocab[file.Model.Unknown]; !ok {
		return nil, fmt.Errorf("the vocabulary lacks its token for unknown words")
	}
	return t, nil
}

// encode returns the ids of the first tokens of text. The names of special
// tokens are text like any other.
func (t *tokenizer) encode(text string, limit int) []int {
	var ids []int
	for word := range strings.FieldsSeq(t.separate(text)) {
		if ids = t.appendPieces(ids, word); len(ids) >= limit {
			return ids[:limit]
		}
	}
	return ids
}

// separate cleans text and puts spaces around whatever is a word by itself.
func (t *tokenizer) separate(text string) string {
	if t.stripAccents {
		text = norm.NFD.String(text)
	}
	var b strings.Builder
	for _, r := range text {
		switch {
		case r == '\t' || r == '\n' || r == '\r':
			b.WriteByte(' ')
		case r == utf8.RuneError, unicode.In(r, unicode.Cc, unicode.Cf, unicode.Co), t.stripAccents && unicode.Is(unicode.Mn, r):
		case unicode.IsPunct(r), r < utf8.RuneSelf && unicode.IsSymbol(r), r >= 0x3400 && unicode.Is(unicode.Han, r):
			b.WriteString(" " + string(r) + " ")
		case t.lower:
			b.WriteRune(unicode.ToLower(r))
		default:
			b.WriteRune(r)
		}
	}
	return b.String()
}

// appendPieces takes the longest known piece each time. A word with any part
// that is not known is unknown as a whole.
func (t *tokenizer) appendPieces(ids []int, word string) []int {
	start := len(ids)
	if utf8.RuneCountInString(word) > maxWordRunes {
		return append(ids, t.unknown)
	}
	for prefix := ""; word != ""; prefix = "##" {
		end := len(word)
		for ; end > 0; end-- {
			if id, ok := t.vocab[prefix+word[:end]]; ok {
				ids = append(ids, id)
				break
			}
		}
		if end == 0 {
			return append(ids[:start], t.unknown)
		}
		word = word[end:]
	}
	return ids
}
