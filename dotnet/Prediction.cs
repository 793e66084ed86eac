using System.Text.Json;

namespace OnnxGrad;

/// <summary>An object in an image, with its edges in the image's pixels.</summary>
public sealed record Box(string Label, double Score, double Left, double Top, double Right, double Bottom);

/// <summary>A model's answer for one sample. What its task does not give is null or empty.</summary>
/// <param name="Row">All of it, as the command's JSON has it.</param>
public sealed record Prediction(JsonElement Row)
{
    /// <summary>A path, a text, a table's id, or else the row's number.</summary>
    public string Input => Row.GetProperty("input").ToString();

    /// <summary>The class, or the first of <see cref="Labels"/>.</summary>
    public string? Label => Labels.FirstOrDefault();

    /// <summary>The probability of <see cref="Label"/>.</summary>
    public double? Score => Scores is [var first, ..] ? first : null;

    /// <summary>Each label that applies.</summary>
    public IReadOnlyList<string> Labels => [.. All("label").Select(each => each.ToString())];

    /// <summary>The probability of each of <see cref="Labels"/>.</summary>
    public IReadOnlyList<double> Scores => [.. All("score").Select(Number)];

    /// <summary>The quantities of a regression.</summary>
    public IReadOnlyList<double> Values => Reply is null ? [.. All("value").Select(Number)] : [];

    /// <summary>What a language model replies.</summary>
    public string? Reply => All("value") is [{ ValueKind: JsonValueKind.String } text] ? text.GetString() : null;

    /// <summary>The sample's vector.</summary>
    public float[] Embedding => [.. All("embedding").Select(each => (float)Number(each))];

    /// <summary>For each row of pixels, each one's class by its position.</summary>
    public int[][] Mask => [.. All("mask").Select(row => row.EnumerateArray().Select(each => each.GetInt32()).ToArray())];

    /// <summary>The objects that were found.</summary>
    public IReadOnlyList<Box> Boxes => [.. All("boxes").Select(each =>
    {
        double[] edges = [.. each.GetProperty("box").EnumerateArray().Select(Number)];
        return new Box(each.GetProperty("label").ToString(), Number(each.GetProperty("score")),
            edges[0], edges[1], edges[2], edges[3]);
    })];

    /// <inheritdoc/>
    public override string ToString() => Row.GetRawText();

    internal static Prediction[] Take(BytesHandle lines) =>
        [.. Native.TakeText(lines).Split('\n', StringSplitOptions.RemoveEmptyEntries)
            .Select(line => new Prediction(JsonDocument.Parse(line).RootElement))];

    private static double Number(JsonElement value) =>
        value.ValueKind == JsonValueKind.Number ? value.GetDouble() : double.NaN;

    private JsonElement[] All(string key) => !Row.TryGetProperty(key, out var value) ? []
        : value.ValueKind == JsonValueKind.Array ? [.. value.EnumerateArray()] : [value];
}
