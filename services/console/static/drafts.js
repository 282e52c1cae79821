// The public messages that are being written, and that no snapshot has as messages yet.

export class Drafts {
  #texts = new Map();

  /** Start from a snapshot, whose position the stream then goes on from. */
  reset(snapshot) {
    this.#texts = new Map(Object.entries(snapshot.drafts).map(([id, text]) => [id, { points: [...text] }]));
  }

  take({ type, data, position }) {
    const id = data.message_id;
    if (type === "message.delta") {
      const { points } = this.#texts.get(id) ?? { points: [] };
      // An offset counts code points, which a string's length does not.
      if (data.offset <= points.length) this.#texts.set(id, { points: [...points.slice(0, data.offset), ...data.text], phase: data.phase });
    } else if (type === "message.completed") this.#texts.set(id, { points: [...data.text], phase: data.phase, ended: position });
    else if (type === "message.failed" && data.text) this.#texts.set(id, { points: [...data.text], ended: position }); // The transcript keeps that.
    else if (type === "message.failed") this.#texts.delete(id);
    else if (type === "session.erased") this.#texts.clear();
  }

  /** Let go of what a newer snapshot covers. */
  settle(snapshot) {
    for (const [id, { ended }] of this.#texts) if (ended <= snapshot.position && !(id in snapshot.drafts)) this.#texts.delete(id);
  }

  list() {
    return [...this.#texts].map(([key, { points, phase, ended }]) =>
      ({ key, kind: phase === "reasoning_summary" ? "reasoning" : "assistant", text: points.join(""), open: !ended }));
  }
}
