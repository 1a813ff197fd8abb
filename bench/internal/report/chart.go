package report

import (
	"fmt"
	"html"
	"strings"
)

// A chart's measures, in pixels.
const (
	chartWidth, labelWidth, barWidth = 900, 380, 370
	chartTop, lineHeight, barHeight  = 48, 22, 14
)

// Chart returns an SVG image of the row's times: a bar to each p50, and a line on to its p99.
func (r Row) Chart() string {
	var times []Series
	var longest float64
	for _, s := range r.Series {
		if s.Unit == "ms" {
			times, longest = append(times, s), max(longest, s.P50)
		}
	}
	if longest == 0 {
		return ""
	}
	// One slow sample must not flatten every bar, so a p99 can run off the scale.
	scale := func(ms float64) float64 { return min(ms/(1.2*longest), 1) * barWidth }

	var b strings.Builder
	text := func(x float64, y int, attributes, s string) {
		fmt.Fprintf(&b, `<text x="%.0f" y="%d" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(s))
	}
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12">`+"\n",
		chartWidth, chartTop+len(times)*lineHeight+26)
	b.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	text(10, 18, `font-weight="bold"`, r.Name+": p50 (bar) and p99 (line), shorter is better")
	text(10, 35, `fill="#555"`, "Lane: "+r.Lane)
	for i, s := range times {
		y, colour := chartTop+i*lineHeight, "#2563eb"
		if s.Peer {
			colour = "#9ca3af"
		}
		text(labelWidth-8, y+barHeight-3, `text-anchor="end"`, s.Name)
		fmt.Fprintf(&b, `<path d="M%d %dh%.1f" stroke="#111"/>`+"\n", labelWidth, y+barHeight/2, scale(s.P99))
		fmt.Fprintf(&b, `<rect x="%d" y="%d" width="%.1f" height="%d" fill="%s"/>`+"\n", labelWidth, y, max(scale(s.P50), 1), barHeight, colour)
		text(labelWidth+scale(s.P99)+6, y+barHeight-3, `fill="#111"`, figure(s.P50, "")+" / "+figure(s.P99, s.Unit))
	}
	text(10, chartTop+len(times)*lineHeight+14, `fill="#555" font-size="10"`, r.Machine+". "+r.Command)
	return b.String() + "</svg>\n"
}
