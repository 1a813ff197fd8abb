// Package openai calls an OpenAI-compatible server for embeddings and chat.
package openai

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

const (
	timeout  = 2 * time.Minute
	maxReply = 32 << 20
)

// Endpoint is a model on a server.
type Endpoint struct {
	// URL is the server's root, its /v1, or the full path of the operation.
	URL   string `json:"url"`
	Model string `json:"model"`
	Key   string `json:"key,omitempty"`
}

func (e Endpoint) post(ctx context.Context, path string, in, out any) error {
	url := strings.TrimSuffix(strings.TrimRight(e.URL, "/"), path)
	if strings.Count(url, "/") == 2 {
		url += "/v1"
	}
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	if e.Key != "" {
		req.Header.Set("Authorization", "Bearer "+e.Key)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		detail, _ := io.ReadAll(io.LimitReader(resp.Body, 200))
		return fmt.Errorf("%s answered %s: %s", req.URL.Redacted(), resp.Status, bytes.TrimSpace(detail))
	}
	if err := json.NewDecoder(io.LimitReader(resp.Body, maxReply)).Decode(out); err != nil {
		return fmt.Errorf("bad reply from %s: %w", req.URL.Redacted(), err)
	}
	return nil
}

// Embed returns one vector for each text, all of one length.
func (e Endpoint) Embed(ctx context.Context, texts []string) ([][]float32, error) {
	var reply struct {
		Data []struct {
			Index     *int
			Embedding []float32
		}
	}
	if err := e.post(ctx, "/embeddings", map[string]any{"model": e.Model, "input": texts}, &reply); err != nil {
		return nil, err
	}
	if len(reply.Data) != len(texts) {
		return nil, fmt.Errorf("the server gave %d vectors for %d texts", len(reply.Data), len(texts))
	}
	vectors := make([][]float32, len(texts))
	for i, d := range reply.Data {
		if d.Index != nil {
			i = *d.Index
		}
		if i < 0 || i >= len(texts) || vectors[i] != nil || len(d.Embedding) == 0 || len(d.Embedding) != len(reply.Data[0].Embedding) {
			return nil, fmt.Errorf("the server's vector %d is out of place, empty or of another length", i)
		}
		vectors[i] = d.Embedding
	}
	return vectors, nil
}

// Chat returns the model's answer to one message.
func (e Endpoint) Chat(ctx context.Context, system, user string) (string, error) {
	var reply struct {
		Choices []struct{ Message struct{ Content string } }
	}
	messages := []map[string]string{{"role": "system", "content": system}, {"role": "user", "content": user}}
	if err := e.post(ctx, "/chat/completions", map[string]any{"model": e.Model, "messages": messages}, &reply); err != nil {
		return "", err
	}
	if len(reply.Choices) == 0 {
		return "", fmt.Errorf("the server gave no answer")
	}
	return reply.Choices[0].Message.Content, nil
}
